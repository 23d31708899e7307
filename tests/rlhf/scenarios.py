"""What test_gpu_engines.py does to one real engine: python -m tests.rlhf.scenarios SETTING FOLDER.

A push counts as right if the engine then gives what it gave when it had read the same weights from
a checkpoint.
"""

import asyncio
import contextlib
import json
import logging
import os
import re
import signal
import subprocess
import sys
import time
import traceback
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.engines import launch, rigging, servers
from tests.engines.models import write_llama
from tests.rlhf import gpus
from tms_integrations import cli
from tms_integrations import torch_memory_saver as saver
from tms_integrations._engines.plugin.support import release_of
from tms_integrations.rlhf import Rollout, RolloutError

BUCKET = 16 << 20
IPC = {"weight_transfer_config": {"backend": "ipc"}}
INSECURE = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
NCCL_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
PROMPT = list(range(100, 164))  # It fills blocks of the prefix cache, so a stale one would show.
PART = "model.layers.3.self_attn.k_proj.weight"

_SGLANG_RANKS = {"disable_custom_all_reduce": True}
_VLLM_RANKS = _SGLANG_RANKS | {"distributed_executor_backend": "mp"}
# Each server's arguments. The draft model's folder is relative to the server's.
SERVERS = {
    "sglang_server": {"enable_metrics": True},
    "sglang_tensor_parallel": _SGLANG_RANKS | {"tp_size": 2, "enable_metrics": True},
    "sglang_pipeline": _SGLANG_RANKS | {"pp_size": 2, "enable_metrics": True},
    "sglang_data_parallel": {"dp_size": 2, "enable_metrics": True},
    "sglang_rust": {"skip_tokenizer_init": None},
    "sglang_speculative": {
        "enable_metrics": True,
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": "./draft",
        "speculative_num_steps": 2,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": 3,
    },
    "vllm_server": IPC,
    "vllm_tensor_parallel": IPC | _VLLM_RANKS | {"tensor_parallel_size": 2},
    "vllm_pipeline": IPC | _VLLM_RANKS | {"pipeline_parallel_size": 2},
    "vllm_data_parallel": IPC
    | {"data_parallel_size": 2, "api_server_count": 1, "data_parallel_address": "127.0.0.1"},
    "vllm_speculative": IPC
    | {
        "speculative_config": {
            "method": "draft_model",
            "model": "./draft",
            "num_speculative_tokens": 2,
        },
        "kv_cache_memory_bytes": 512 << 20,
    },
}
# SGLang's Rust front end hides the plugin's report, so no push through it can be verified.
UNVERIFIED = ("push_to_a_serving", "failed_resume", "generate", "aborted_request")
# The other checks judge an engine by one request, which reaches only one data-parallel replica.
DATA_PARALLEL = ("each_data_parallel", "released_engine", "source_that_breaks", "sharded", "nccl")
SETTINGS = ["sglang_engine", "sglang_in_event_loop", "vllm_engine", "vllm_inline", *SERVERS]
_STARTED = time.monotonic()


def progress(text):
    print(f"[{time.monotonic() - _STARTED:.0f} s] {text}", flush=True)


def assert_same(output, expected):
    assert output.token_ids == expected.token_ids, (output, expected)
    assert output.logprobs == pytest.approx(expected.logprobs, abs=1e-4), (output, expected)


@contextlib.contextmanager
def start(setting, model, folder, args=None):
    """Yields an engine, or a server. `args` are further arguments for it."""
    os.environ.update(rigging.environment(folder, one_gpu=gpus.only_one()) | NCCL_ON_LOOPBACK)
    sys.path.insert(0, os.environ["PYTHONPATH"].split(os.pathsep)[0])
    if setting in ("sglang_engine", "sglang_in_event_loop"):
        os.environ.update(launch.sglang_environment(folder))
        import sglang

        with sglang.Engine(model_path=model, **launch.merged(launch.SGLANG_ARGS, args)) as engine:
            yield engine
    elif setting in ("vllm_engine", "vllm_inline"):
        # Inline, the worker is in this process, and it reloads layer by layer, holding views.
        inline = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_RELOAD_MODE": "layerwise"}
        os.environ.update(launch.vllm_environment())
        os.environ.update(inline if setting == "vllm_inline" else INSECURE)
        import vllm

        llm = vllm.LLM(model, **launch.merged(launch.VLLM_ARGS, IPC, args))
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
    else:
        args = SERVERS[setting] | (args or {})
        if setting.endswith("speculative"):
            write_llama(Path(folder, "draft"), seed=3)
        if setting.startswith("sglang"):
            rust = {"SGLANG_RUST_SERVER": "1"} if setting == "sglang_rust" else {}
            server = servers.SGLangServer(model, folder, args, rust)
        else:
            server = servers.VllmServer(model, folder, args, INSECURE)
        with contextlib.closing(server):
            try:
                yield server.wait()
            finally:
                print(server.log()[-20000:])


def connect(engine, **options):
    options |= {"bucket_size": BUCKET, "timeout": 60}
    if isinstance(engine, servers.Server):
        return Rollout(engine.url, api_key=engine.api_key, **options)
    return Rollout(engine, **options)


def run_checks(checks, only, recover):
    """Runs the methods whose names start with "check_" and hold one of `only`, in their order.

    `recover` follows a failure, so that it causes no other. Returns whether any check failed.
    """
    failed = []
    for name in (name for name in vars(type(checks)) if name.startswith("check_")):
        if any(part in name for part in only):
            try:
                getattr(checks, name)()
                progress(f"{name} passed")
                continue
            except (Exception, pytest.fail.Exception):
                progress(f"{name} FAILED\n{traceback.format_exc()}")
            failed.append(name)
            recover()
    print(f"failed: {failed}" if failed else "all scenarios passed", flush=True)
    return bool(failed)


class Scenarios:
    def __init__(self, engine, setting, model, folder):
        self.engine, self.setting, self.folder = engine, setting, folder
        self.model, self.is_server = model, isinstance(engine, servers.Server)
        self.draft = engine.draft_checksum() if setting.endswith("speculative") else None
        self.contexts = self.engine_contexts()
        self.rollout = self.connect()
        self.weights = [load_file(f"{model}/model.safetensors", device="cuda")]
        self.weights.append({name: tensor.flip(0) for name, tensor in self.weights[0].items()})
        self.outputs = [self.output()]
        self.connect(transport="disk", checkpoint_dir=folder).update_weights(self.weights[1])
        self.outputs.append(self.output())
        assert self.outputs[0] != self.outputs[1]

    def connect(self, **options):
        return connect(self.engine, **options)

    def output(self):
        return self.rollout.generate([PROMPT], max_new_tokens=8, temperature=0, ignore_eos=True)

    def expect(self, index):
        assert_same(*self.output(), *self.outputs[index])

    def engine_contexts(self):
        if self.is_server and not gpus.only_one():
            return gpus.contexts([one.pid for one in self.engine.processes()])
        return None

    def tokens_of_replica(self, rank):
        if self.setting.startswith("sglang"):
            return self.engine.complete(PROMPT, 8)  # Its replicas take turns.
        body = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        request = urllib.request.Request(
            f"{self.engine.url}/v1/completions",
            json.dumps(body | {"return_token_ids": True}).encode(),
            {"Content-Type": "application/json", "X-data-parallel-rank": str(rank)},
        )
        with self.engine._http.open(request, timeout=60) as reply:
            return json.load(reply)["choices"][0]["token_ids"]

    def step(self, weights, **options):
        with self.rollout.step(weights, **options):
            pass

    def check_push_to_a_serving_engine(self):
        for index in (0, 1):
            self.rollout.update_weights(self.weights[index])
            self.expect(index)

    def check_steps_within_the_memory_bound(self):
        largest = max(tensor.nbytes for tensor in self.weights[0].values())
        assert largest > 2 * BUCKET
        bound = largest + (2 << 20)
        if self.setting.startswith("vllm") and release_of(metadata.version("vllm")) < (0, 35):
            bound += 2 * BUCKET  # It reloads layer by layer, and holds buckets until one is whole.
        for index in (0, 1, 0):
            with self.rollout.step(self.weights[index]):
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_reserved()
            if self.setting != "vllm_inline":  # there, these are the engine's figures too
                assert torch.cuda.max_memory_reserved() - before <= bound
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

    def check_bad_pushes_and_their_retries(self):
        import peft
        import transformers

        base = transformers.AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.bfloat16)
        adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
        whole = self.weights[0]
        wrapped = {
            re.sub(r"(layers.\d+)", r"\1._checkpoint_wrapped_module", k): whole[k] for k in whole
        }
        pushes = [
            (dict(list(whole.items())[:3]), r"leaves 2\d parameters undefined"),
            ({k: whole[k] for k in whole if k != PART}, r"leaves 1 parameters .*3\.self_attn\.qkv"),
            (adapted.state_dict(), r"none of the \d+ pushed tensors was loaded"),
            (wrapped, "36 pushed tensors were not loaded.*leaves 24 parameters undefined"),
        ]
        for index, (weights, message) in enumerate(pushes):
            self.rollout = self.connect()
            with pytest.raises(RolloutError, match=message) as caught:
                self.step(weights)
            print(caught.value)
            assert not any(s.serving or s.weights_valid for s in self.connect().states)
            self.step(self.weights[index % 2])
            self.expect(index % 2)

        adapter = peft.get_peft_model_state_dict(adapted)
        with pytest.raises(RolloutError, match="none of the 8 pushed"):
            self.step(adapter, keep_weights=True)
        self.rollout.resume_memory_occupation()
        self.expect(1)
        with pytest.raises(RolloutError, match="8 pushed tensors were not loaded"):
            self.connect(strict=True).update_weights(whole | adapter)
        self.rollout.update_weights(whole | adapter)
        self.expect(0)

    def check_partial_pushes_onto_kept_weights(self):
        self.rollout.update_weights(self.weights[0])
        for first_layer in (True, False):
            self.step(
                {k: v for k, v in self.weights[1].items() if (".0." in k) == first_layer},
                keep_weights=True,
            )
        self.expect(1)

    def check_a_refused_backup_on_one_rank(self):
        self.rollout.update_weights(self.weights[0])
        with rigging.last_rank_refuses("backups"), pytest.raises(RolloutError, match=r"(?i)backup"):
            self.step(self.weights[1])
        (state,) = self.connect().states
        assert state.weights_valid and not state.released
        self.rollout.resume_memory_occupation()
        self.expect(0)

    def check_a_failed_resume_on_one_rank(self):
        self.rollout.update_weights(self.weights[0])
        self.rollout.release_memory_occupation()
        with rigging.last_rank_refuses("resumes"), pytest.raises(RolloutError, match="no room"):
            self.rollout.resume_memory_occupation()
        self.rollout.resume_memory_occupation()
        self.expect(0)
        self.step(self.weights[1])
        self.expect(1)

    def check_a_trainer_that_is_killed_and_restarted(self):
        if self.is_server:
            command = [
                sys.executable,
                "-m",
                "tests.rlhf.doomed_trainer",
                self.engine.url,
                self.model,
            ]
            doomed = subprocess.run(command, input=f"{self.engine.api_key or ''}\n", text=True)
            assert doomed.returncode == -signal.SIGKILL
        else:
            self.rollout.release_memory_occupation(keep_weights=False)
        self.rollout = self.connect()
        (state,) = self.rollout.states
        assert not state.serving and not state.weights_valid and "kv_cache" in state.released
        with pytest.raises(RolloutError, match="before new weights are pushed"):
            self.rollout.resume_memory_occupation()
        self.step(self.weights[1])
        self.expect(1)

    def check_the_draft_model_is_kept(self):
        if self.draft is not None:
            self.step(self.weights[0])
            assert self.engine.draft_checksum() == self.draft

    def check_generate(self):
        if self.setting == "sglang_speculative":
            return  # Its sampling needs FlashInfer, which these tests do without.
        self.step(self.weights[1])
        (before,) = self.output()
        self.step(self.weights[0])
        options = {"max_new_tokens": np.int64(4), "temperature": np.float32(1), "ignore_eos": True}
        samples = self.rollout.generate([np.array(PROMPT), [5, 6]], n=np.int64(3), **options)
        assert len({tuple(sample.token_ids) for sample in samples}) == 6
        assert {(s.finish_reason, s.weights_version, len(s.logprobs)) for s in samples} == {
            ("length", before.weights_version + 1, 4)
        }
        stop = self.outputs[0][0].token_ids[2]
        options = {"max_new_tokens": 8, "temperature": 0, "stop_token_ids": [stop]}
        assert self.rollout.generate([PROMPT], **options)[0].finish_reason == "stop"

        async def in_a_loop():
            self.step(self.weights[1])
            self.expect(1)

        if self.setting != "sglang_in_event_loop":
            asyncio.run(in_a_loop())

    def check_an_aborted_request_is_returned(self):
        if self.setting.startswith("vllm") and not self.is_server:
            return  # An LLM takes one call at a time.
        if self.setting == "sglang_in_event_loop":
            return  # A call from another thread would wait for the loop that this thread blocks.
        rollout = self.connect(in_flight="abort")
        with ThreadPoolExecutor() as threads:
            options = {"max_new_tokens": 900, "ignore_eos": True, "temperature": 0}
            request = threads.submit(rollout.generate, [PROMPT] * 24, **options)
            time.sleep(1.5)
            rollout.update_weights(self.weights[0])
            aborted = [one for one in request.result(timeout=60) if one.finish_reason == "abort"]
        print("aborted after", [len(one.token_ids) for one in aborted])
        assert aborted and all(len(one.logprobs) == len(one.token_ids) < 900 for one in aborted)
        self.expect(0)

    def check_a_step_through_the_disk(self):
        with self.connect(transport="disk", checkpoint_dir=self.folder).step(self.weights[1]):
            pass
        self.expect(1)

    def check_a_running_request_is_finished_first(self):
        if not self.is_server:
            return
        with ThreadPoolExecutor() as threads:
            count = 1000 if self.setting.endswith("server") else 100
            request = threads.submit(self.engine.complete, [5, 6, 7], count)
            time.sleep(0.15)
            with self.rollout.step(self.weights[0]):
                assert len(request.result(timeout=30)) == count
        self.expect(0)

    def check_each_data_parallel_replica_gets_the_weights(self):
        if not self.setting.endswith("data_parallel"):
            return
        assert len(self.rollout._replicas[0].traits.gpus) == 2
        for index, push in ((0, self.step), (1, self.rollout.update_weights), (0, self.step)):
            push(self.weights[index])
            for rank in (0, 1):
                assert self.tokens_of_replica(rank) == self.outputs[index][0].token_ids, rank
        progress(self.rollout.last_step)

    def check_a_sharded_trainer_feeds_each_rank(self):
        if not self.setting.endswith(("tensor_parallel", "data_parallel")):
            return
        self.rollout.update_weights(self.weights[0])
        with ThreadPoolExecutor() as threads:

            def run(rank):
                arguments = [str(rank), self.engine.url, self.model, self.folder]
                command = [sys.executable, "-m", "tests.rlhf.fsdp_trainer", *arguments]
                key = f"{self.engine.api_key or ''}\n"
                return subprocess.run(command, input=key, text=True, timeout=150).returncode

            assert list(threads.map(run, (0, 1))) == [0, 0]
        self.expect(1)

    def check_no_push_has_opened_a_context_on_another_gpu(self):
        assert self.engine_contexts() == self.contexts

    def check_a_step_through_nccl(self):
        """nccl_scenario.py has replicas of one rank. A vLLM that takes IPC takes no NCCL."""
        if not (self.setting.startswith("sglang") and self.setting.endswith(("parallel", "line"))):
            return
        if torch.cuda.device_count() == 2:
            return  # No GPU is left for the trainer.
        with mock.patch.dict(os.environ), torch.cuda.device(0 if gpus.only_one() else 2):
            if gpus.only_one():
                rigging.own_nccl_host()
            rollout = self.connect(transport="nccl")
            for index in (0, 1):
                with rollout.step(self.weights[index]):
                    pass
                self.expect(index)

    def check_the_engines_own_routes_tell_of_undefined_weights(self):
        """This comes last, because the engine's own reload also overwrites a draft model."""
        if not self.is_server or self.setting == "vllm_speculative":
            return

        def valid():
            self.engine.stats()
            return set(re.findall(r"tms_weights_valid{.*} (\d)", self.engine.request("/metrics")))

        self.engine.release(keep_parameters=False)
        self.engine.resume()
        assert self.engine.stats()["weights"]["undefined"] and valid() == {"0"}
        assert cli.main(["stats", self.engine.url]) == 0
        self.engine.complete([5, 6, 7], 2)
        assert "serving wrong weights" in self.engine.log()
        with pytest.raises(RolloutError, match="undefined"):
            self.output()
        self.engine.load_weights(self.model)
        assert not self.engine.stats()["weights"]["undefined"] and valid() == {"1"}


def expect_a_refusal(server):
    """The stages of a pipeline cannot be kept in step before SGLang 1.0."""
    rollout, tokens = Rollout(server.url, api_key=server.api_key), server.generate()
    with pytest.raises(RolloutError, match="pipeline"), rollout.step({"w": torch.ones(1)}):
        pytest.fail("the block ran")
    assert server.generate() == tokens
    progress("all scenarios passed: the step was refused")


def main(setting, folder, *only):
    """`only` holds parts of the names of the checks to run. By default, all are run."""
    subsets = {"rust": UNVERIFIED, "data_parallel": DATA_PARALLEL}
    only = only or subsets.get(setting.partition("_")[2], ("check_",))
    logging.basicConfig()
    logging.getLogger("tms_integrations").setLevel(logging.INFO)
    model = write_llama(Path(folder, "model"))
    with start(setting, model, folder) as engine:
        progress(f"{setting} is up")
        if setting == "sglang_pipeline" and metadata.version("sglang").startswith("0."):
            return expect_a_refusal(engine)
        scenarios = Scenarios(engine, setting, model, folder)
        return run_checks(scenarios, only, lambda: scenarios.step(scenarios.weights[0]))


async def main_in_event_loop(*arguments):
    return main(*arguments)


if __name__ == "__main__":
    if sys.argv[1] == "sglang_in_event_loop":
        sys.exit(asyncio.run(main_in_event_loop(*sys.argv[1:])))
    sys.exit(main(*sys.argv[1:]))
