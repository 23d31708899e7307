"""What test_gpu_engines.py does to one real engine: python -m tests.rlhf.scenarios SETTING FOLDER.

A push counts as right if the engine then gives what it gave when it had read the same weights from
a checkpoint.
"""

import contextlib
import logging
import os
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.engines import launch, servers
from tests.engines.models import write_llama
from tms_integrations import torch_memory_saver as saver
from tms_integrations.rlhf import Rollout, RolloutError

BUCKET = 16 << 20
IPC = {"weight_transfer_config": {"backend": "ipc"}}
INSECURE = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}


@contextlib.contextmanager
def start(setting, model, folder):
    """Yields an engine, or a server."""
    if setting == "sglang_engine":
        os.environ.update(launch.sglang_environment(folder))
        import sglang

        with sglang.Engine(model_path=model, **launch.SGLANG_ARGS) as engine:
            yield engine
    elif setting in ("vllm_engine", "vllm_inline"):
        # Inline, the worker is in this process, and it reloads layer by layer, holding views.
        inline = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_RELOAD_MODE": "layerwise"}
        os.environ.update(launch.vllm_environment())
        os.environ.update(inline if setting == "vllm_inline" else INSECURE)
        import vllm

        llm = vllm.LLM(model, **launch.VLLM_ARGS | IPC)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
    else:
        if setting == "sglang_server":
            server = servers.SGLangServer(model, folder)
        else:
            server = servers.VllmServer(model, folder, IPC, INSECURE)
        with contextlib.closing(server):
            try:
                yield server.wait()
            finally:
                print(server.log()[-20000:])


class Scenarios:
    def __init__(self, engine, setting, model, folder):
        self.engine, self.setting, self.folder = engine, setting, folder
        self.rollout = self.connect()
        self.weights = [load_file(f"{model}/model.safetensors", device="cuda")]
        self.weights.append({name: tensor.flip(0) for name, tensor in self.weights[0].items()})
        self.outputs = [self.output()]
        self.connect(transport="disk", checkpoint_dir=folder).update_weights(self.weights[1])
        self.outputs.append(self.output())
        assert self.outputs[0] != self.outputs[1]

    def connect(self, **options):
        options |= {"bucket_size": BUCKET, "timeout": 60}
        if isinstance(self.engine, servers.Server):
            return Rollout(self.engine.url, api_key=self.engine.api_key, **options)
        return Rollout(self.engine, **options)

    def output(self):
        # Long enough to fill blocks of the prefix cache, so a stale one would show.
        prompt = list(range(100, 164))
        return self.rollout.generate([prompt], max_new_tokens=8, temperature=0, ignore_eos=True)

    def expect(self, index):
        (output,), (expected,) = self.output(), self.outputs[index]
        assert output.token_ids == expected.token_ids, (output, expected)
        assert output.logprobs == pytest.approx(expected.logprobs, abs=1e-4), (output, expected)

    def check_push_to_a_serving_engine(self):
        for index in (0, 1):
            self.rollout.update_weights(self.weights[index])
            self.expect(index)

    def check_steps_within_the_memory_bound(self):
        largest = max(tensor.nbytes for tensor in self.weights[0].values())
        assert largest > 2 * BUCKET
        for index in (0, 1, 0):
            with self.rollout.step(self.weights[index]):
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_reserved()
            if self.setting != "vllm_inline":  # there, these are the engine's figures too
                assert torch.cuda.max_memory_reserved() - before <= largest + (2 << 20)
                assert torch.cuda.memory_reserved() == before
            self.expect(index)

    def check_awkward_sources(self):
        self.rollout.update_weights(
            (name, tensor.t().contiguous().t().float().cpu())
            for name, tensor in self.weights[1].items()
        )
        self.expect(1)
        with saver.region("trainer", enable_cpu_backup=True):
            managed = {name: t.t().contiguous().t().clone() for name, t in self.weights[0].items()}
            self.rollout.update_weights(managed)
        self.expect(0)
        for name, tensor in managed.items():
            tensor.copy_(self.weights[1][name])
        with self.rollout.step(managed):
            saver.pause("trainer")
        self.expect(1)

    def check_requests_to_a_released_engine(self):
        self.rollout.update_weights(self.weights[0])
        for tag in ("kv_cache", "weights", "cuda_graph"):
            self.rollout.release_memory_occupation(tag)
        for tag in ("weights", "weights", "cuda_graph", "kv_cache"):
            with pytest.raises(RolloutError, match="is not serving"):
                self.output()
            self.rollout.resume_memory_occupation(tag)
        self.expect(0)

    def check_a_trainer_that_raises(self):
        with pytest.raises(ZeroDivisionError), self.rollout.step(self.weights[0]):
            raise ZeroDivisionError
        with pytest.raises(RolloutError, match="undefined"):
            self.rollout.resume_memory_occupation()
        with self.rollout.step(self.weights[1]):
            pass
        self.expect(1)

    def check_a_source_that_breaks_half_way(self):
        def source():
            yield from list(self.weights[0].items())[:18]
            raise OSError

        with pytest.raises(OSError):
            self.rollout.update_weights(source())
        with pytest.raises(RolloutError, match="half-updated"):
            self.output()
        with pytest.raises(OSError), self.rollout.step(source):
            pass
        with self.rollout.step(self.weights[1]):
            pass
        self.expect(1)

    def check_a_tensor_that_the_engine_rejects(self):
        self.rollout = self.connect()  # one that has not yet learnt the shapes
        wrong = self.weights[0] | {"model.layers.2.input_layernorm.weight": torch.ones(7)}
        with pytest.raises(RolloutError, match="half-updated") as caught:
            self.rollout.update_weights(wrong)
        print(caught.value)
        assert "[7]" in str(caught.value.failures[0])
        self.rollout.update_weights(self.weights[0])
        self.expect(0)

    def check_a_step_through_the_disk(self):
        with self.connect(transport="disk", checkpoint_dir=self.folder).step(self.weights[1]):
            pass
        self.expect(1)

    def check_a_running_request_is_finished_first(self):
        if not isinstance(self.engine, servers.Server):
            return
        with ThreadPoolExecutor() as threads:
            request = threads.submit(self.engine.complete, [5, 6, 7], 1000)
            time.sleep(0.15)
            with self.rollout.step(self.weights[0]):
                assert len(request.result(timeout=30)) == 1000
        self.expect(0)


def main(setting, folder):
    logging.basicConfig()
    logging.getLogger("tms_integrations").setLevel(logging.INFO)
    model = write_llama(Path(folder, "model"))
    failed = []
    with start(setting, model, folder) as engine:
        scenarios = Scenarios(engine, setting, model, folder)
        for name in (name for name in vars(Scenarios) if name.startswith("check_")):
            try:
                getattr(scenarios, name)()
                print(f"{name} passed", flush=True)
            except (Exception, pytest.fail.Exception):
                print(f"{name} FAILED\n{traceback.format_exc()}", flush=True)
                failed.append(name)
    print(f"failed: {failed}" if failed else "all scenarios passed", flush=True)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
