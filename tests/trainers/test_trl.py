"""The callback in TRL's real GRPOTrainer, on the CPU, with a stand-in for vLLM."""

import os
from types import SimpleNamespace

import pytest
import torch

from tests.trainers.models import TOKENS, write_llama

pytest.importorskip("trl")

from trl.generation import vllm_generation

from tests.trainers import grpo
from tms_integrations import torch_memory_saver
from tms_integrations.trainers.trl import MemorySaverCallback


def paused_tags():
    return {tag for tag, stats in torch_memory_saver.stats().items() if stats.state == "paused"}


class StandIn:
    """Its tokens depend on every weight that it was given."""

    def __init__(self, **_):
        self.paused_at_start = paused_tags()
        self.weights, self.awake = {}, {"weights", "kv_cache"}
        self.while_generating = lambda: None
        worker = SimpleNamespace(model_runner=SimpleNamespace(model=self))
        self.llm_engine = SimpleNamespace(model_executor=SimpleNamespace(driver_worker=worker))

    def load_weights(self, pairs):
        self.weights.update((name, tensor.double().sum().item()) for name, tensor in pairs)

    def reset_prefix_cache(self):
        pass

    def sleep(self, level):
        self.weights, self.awake = {}, set()

    def wake_up(self, tags):
        self.awake.update(tags)

    def generate(self, prompts, **_):
        assert self.awake == {"weights", "kv_cache"}
        self.while_generating()
        random = torch.Generator().manual_seed(hash(tuple(self.weights.values())) % 2**32)
        outputs = []
        for prompt in prompts:
            ids = torch.randint(3, TOKENS, (8,), generator=random).tolist()
            logprobs = [{token: SimpleNamespace(rank=1, logprob=-6.2)} for token in ids]
            completion = SimpleNamespace(token_ids=ids, logprobs=logprobs)
            outputs.append(SimpleNamespace(**prompt, outputs=[completion]))
        return outputs


@pytest.fixture
def make(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # TRL sets RANK and its kin
    monkeypatch.setattr(vllm_generation, "is_vllm_available", lambda min_version=None: True)
    monkeypatch.setattr(vllm_generation, "LLM", StandIn, raising=False)
    monkeypatch.setattr(vllm_generation, "SamplingParams", SimpleNamespace, raising=False)
    model = write_llama(tmp_path / "model")
    small = {"per_device_train_batch_size": 4, "num_generations": 4, "max_steps": 4}
    small |= {"per_device_eval_batch_size": 4, "save_steps": 2, "eval_steps": 2}
    small |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    small |= {"vllm_importance_sampling_correction": False}
    return lambda *callbacks, **options: grpo.make_trainer(
        model, tmp_path / "run", list(callbacks), **small | options
    )


def weights_of(trainer):
    return torch.cat([one.detach().flatten() for one in trainer.model.parameters()])


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_training_evaluation_and_checkpoints_give_the_same_weights(make, tmp_path, kind):
    def options():
        if kind == "full":  # it generates between two backward passes
            return {"gradient_accumulation_steps": 2, "steps_per_generation": 1}
        return {"peft_config": pytest.importorskip("peft").LoraConfig(target_modules=["q_proj"])}

    plain = make(**options())
    start = weights_of(plain)
    plain.train()
    assert not torch.equal(weights_of(plain), start)

    trainer, seen = make(MemorySaverCallback(), **options()), []
    llm = trainer.vllm_generation.llm
    assert llm.paused_at_start > paused_tags()
    llm.while_generating = lambda: seen.append(grpo.resident(trainer))
    trainer.train()
    assert len(seen) >= 6 and all(one == {False} for one in seen)
    assert torch.equal(weights_of(trainer), weights_of(plain))
    assert grpo.rewards(trainer, "eval_reward") == grpo.rewards(plain, "eval_reward") != []

    resumed = make(**options())
    resumed.add_callback(MemorySaverCallback())
    resumed.vllm_generation.llm.while_generating = lambda: seen.append(grpo.resident(resumed))
    seen.clear()
    resumed.train(resume_from_checkpoint=str(tmp_path / "run/checkpoint-2"))
    assert seen and all(one == {False} for one in seen)
    assert torch.equal(weights_of(resumed), weights_of(plain))


def test_the_trainer_can_be_saved_after_ctrl_c_during_generation(make, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    trainer = make(MemorySaverCallback())
    trainer.vllm_generation.llm.while_generating = interrupt
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert trainer.vllm_generation.llm.awake == set()
    trainer.save_model(tmp_path / "saved")
    assert (tmp_path / "saved/model.safetensors").exists()


def test_a_config_without_sleep_mode_is_refused(make):
    with pytest.raises(ValueError, match="vllm_enable_sleep_mode=True"):
        make(MemorySaverCallback(), vllm_enable_sleep_mode=False)


@pytest.mark.gpu
@pytest.mark.vllm
@pytest.mark.exclusive
def test_it_learns_beside_a_real_vllm_that_has_most_of_the_gpu(run_python):
    code = "import runpy; runpy.run_module('tests.trainers.with_vllm', run_name='__main__')"
    assert "learned" in run_python(code, timeout=600).stdout
