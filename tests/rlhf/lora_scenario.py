"""LoRA training beside a real engine: python -m tests.rlhf.lora_scenario SETTING FOLDER [CHECK...].

A setting is one of `SETTINGS`, or of `LARGE`, which fills 80 GB with a 32B-shaped model.
"""

import contextlib
import copy
import gc
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from benchmarks import measure
from tests.engines import servers
from tests.engines.models import write_llama
from tests.idle.servers import GIB, cache_arguments, only_gpu, weight_bytes
from tests.rlhf.lora_trainer import ENGINE_ARGS, LoraTrainer, adapted, on_meta
from tests.rlhf.scenarios import PROMPT, connect, progress, run_checks, start
from tms_integrations import MemorySaverError, offload
from tms_integrations._native import nvml
from tms_integrations.rlhf import Rollout, RolloutError

SETTINGS = ["sglang_server", "sglang_engine", "vllm_server", "vllm_engine", "vllm_inline"]
SETTINGS += ["sglang_tensor_parallel", "vllm_tensor_parallel"]
LARGE = ["sglang_32b", "vllm_32b"]
ROUNDING = 0.25  # the largest mean gap between two computations in bf16


def sample(rollout):
    return rollout.generate([PROMPT], n=4, max_new_tokens=16, temperature=1, ignore_eos=True)


class Checks:
    def __init__(self, engine, setting, folder):
        self.engine, self.setting, self.folder = engine, setting, folder
        self.is_server = isinstance(engine, servers.Server)
        self.can_share = not setting.endswith("parallel")
        self.rollout = connect(engine)
        self.weights = load_file(f"{folder}/model.safetensors")

    def loaded(self):
        import transformers

        kind = transformers.AutoModelForCausalLM
        return kind.from_pretrained(self.folder, dtype=torch.bfloat16, use_kernels=False).cuda()

    def shared(self):
        self.rollout.share_weights(model := adapted(on_meta(self.folder)))
        return model

    def weights_figures(self):
        return self.rollout._replicas[0].client.reports()[0]["tags"]["weights"]

    def greedy(self):
        """A longer prompt would be found in the prefix cache, which changes the rounding."""
        (one,) = self.rollout.generate([[5]], max_new_tokens=8, temperature=0)
        return one.token_ids

    def assert_follows(self, gap, stale_gap=None):
        progress(f"log-probabilities are {gap:.3f} from the trainer's, and {stale_gap} from stale")
        assert gap < ROUNDING and (stale_gap is None or stale_gap > 2 * gap)

    def train(self, model, tag, *, sends_base=False):
        """Three steps. After each, the engine has to follow the new adapter and not the old one."""
        trainer = LoraTrainer(model, rate=0.01)
        adapter_bytes = 2 * sum(one.numel() for one in trainer.adapter)
        handle, samples = offload(model, trainer.optimizer, tag=tag), sample(self.rollout)
        for step in range(3):
            stale = LoraTrainer(copy.deepcopy(model), rate=0)
            handle.pause()
            with self.rollout.step(model, trainer=handle):
                trainer.step(PROMPT, samples)
            pushed = self.rollout.last_step["push"].bytes
            assert (pushed > adapter_bytes) == (sends_base and not step) and pushed >= adapter_bytes
            version, samples = samples[0].weights_version, sample(self.rollout)
            assert samples[0].weights_version == version + 1
            handle.resume()
            self.assert_follows(trainer.gap(PROMPT, samples), stale.gap(PROMPT, samples))
        progress(f"\n{self.rollout.last_step}")

    def reset(self):
        gc.collect()
        with self.rollout.step(self.weights):
            pass

    def check_only_the_adapter_is_sent_without_sharing(self):
        self.train(adapted(self.loaded()), "unshared")

    def check_another_base_is_sent_once_and_a_whole_push_removes_the_adapter(self):
        model = self.loaded()
        model.lm_head.weight.data.neg_()
        self.train(adapted(model), "other base", sends_base=True)
        self.reset()
        self.assert_follows(LoraTrainer(self.loaded(), 0).gap(PROMPT, sample(self.rollout)))

    def check_a_meta_model_trains_on_the_engines_weights(self):
        if not self.can_share:
            with pytest.raises(RolloutError, match="sharded"):
                self.shared()
            return
        gc.collect()
        allocated, pauses = torch.cuda.memory_allocated(), self.weights_figures()["pauses"]
        self.rollout.share_weights(model := on_meta(self.folder))
        assert torch.cuda.memory_allocated() - allocated < 1 << 20
        torch.testing.assert_close(
            {name: one.cpu() for name, one in model.state_dict().items()},
            self.weights,
            rtol=0,
            atol=0,
        )
        self.train(adapted(model), "shared")
        assert self.weights_figures()["pauses"] == pauses

    def check_shared_weights_are_neither_written_nor_released(self):
        if not self.can_share:
            return
        self.rollout.share_weights(model := adapted(self.loaded()))
        self.rollout.update_weights(model)
        tokens = self.greedy()
        with pytest.raises(MemorySaverError, match="shared with an engine"):
            model.merge_adapter()
        with pytest.raises(RolloutError, match="could not free them"):
            self.rollout.release_memory_occupation()
        if self.is_server:
            for call in self.engine.release, lambda: self.engine.load_weights(self.folder):
                with pytest.raises(servers.Refused):
                    call()
        assert self.weights_figures()["state"] == "active"
        assert self.greedy() == tokens

    def check_a_trainer_that_is_killed_in_a_step_after_a_raw_write(self):
        if not (self.can_share and self.is_server):
            return
        self.reset()
        command = [sys.executable, "-m", __spec__.name, "doomed", self.engine.url, self.folder]
        doomed = subprocess.run(command, input=f"{self.engine.api_key or ''}\n", text=True)
        assert doomed.returncode == -signal.SIGKILL
        self.rollout = connect(self.engine)
        self.rollout.release_memory_occupation()
        assert self.weights_figures()["device_bytes"] == 0
        self.rollout.resume_memory_occupation()
        self.assert_follows(LoraTrainer(self.loaded(), 0).gap(PROMPT, sample(self.rollout)))
        self.train(self.shared(), "restarted")

    def check_the_trainer_saves_after_the_engine_is_killed(self):
        """This comes last."""
        if not (self.can_share and self.is_server):
            return
        self.reset()
        trainer, samples = LoraTrainer(self.shared(), rate=0.01), sample(self.rollout)
        with pytest.raises(RolloutError), self.rollout.step(trainer.model):
            processes = self.engine.processes()
            self.engine.close()
            psutil.wait_procs(processes, timeout=30)
            torch.full([GIB // 4], 7, dtype=torch.uint8, device="cuda")  # over any freed memory
            trainer.step(PROMPT, samples)
        saved = Path(self.folder).with_name("saved")
        trainer.model.save_pretrained(saved / "adapter")
        assert any(map(torch.any, load_file(saved / "adapter/adapter_model.safetensors").values()))
        trainer.model.unload().save_pretrained(saved)
        torch.testing.assert_close(
            load_file(saved / "model.safetensors"), self.weights, rtol=0, atol=0
        )


def doomed_trainer(url, folder):
    """Its write goes round the guard, so only the read-only mapping protects the engine."""
    rollout, model = Rollout(url, api_key=input()), adapted(on_meta(folder))
    rollout.share_weights(model)
    with rollout.step(model):
        with contextlib.suppress(RuntimeError), torch._C.DisableTorchFunction():
            model.lm_head.weight.zero_()
            torch.cuda.synchronize()
        signal.raise_signal(signal.SIGKILL)


def train_large(engine, model):
    rollout, base = connect(engine), on_meta(model)
    rollout.share_weights(base)
    trainer = LoraTrainer(adapted(base), rate=0.01)
    handle = offload(trainer.model, trainer.optimizer)
    handle.pause()
    for step in range(4):
        samples = sample(rollout)
        assert [(len(one.token_ids), one.weights_version) for one in samples] == [(16, step)] * 4
        with rollout.step(trainer.model, trainer=handle):
            gap, loss = trainer.gap(PROMPT, samples), trainer.step(PROMPT, samples)
        progress(f"step {step}: loss {loss:.4f}, gap {gap:.4f}\n{rollout.last_step}")
        assert gap < ROUNDING
    handle.resume()
    assert all(one.isfinite().all() for one in trainer.adapter) and trainer.adapter[-1].any()


def main_large(kind, folder):
    model = write_llama(Path(folder, "model"), "32b")
    args = ENGINE_ARGS[kind] | cache_arguments(kind, "32b", 4 * GIB) | {"load_format": "dummy"}
    gpu, peaks = only_gpu()[0], []

    def used_bytes():
        memory = nvml.gpu_memory(gpu)
        return memory.total - memory.free

    with (
        measure.peak_growth(peaks, used_bytes),
        start(f"{kind}_server", model, folder, args) as engine,
    ):
        train_large(engine, model)
    progress(f"{weight_bytes('32b') / 1e9:.1f} GB of weights; the peak was {peaks[0] / 1e9:.1f} GB")
    assert weight_bytes("32b") < peaks[0] < 80e9
    progress("all scenarios passed")


def main(setting, folder, *only):
    kind = setting.partition("_")[0]
    if setting in LARGE:
        return main_large(kind, folder)
    model = write_llama(Path(folder, "model"))
    with start(setting, model, folder, ENGINE_ARGS[kind]) as engine:
        progress(f"{setting} is up")
        checks = Checks(engine, setting, model)
        return run_checks(checks, only or ["check_"], checks.reset)


if __name__ == "__main__":
    sys.exit(doomed_trainer(*sys.argv[2:]) if sys.argv[1] == "doomed" else main(*sys.argv[1:]))
