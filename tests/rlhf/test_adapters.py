"""Models with peft's adapters and torch's wrappers reach the engine as plain checkpoints."""

import copy

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.rlhf.doubles import SGLang, assert_holds
from tests.rlhf.peft_models import llama, peft, trained
from tms_integrations import offload
from tms_integrations.rlhf import Rollout

LORA = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
CONFIGS = {
    "lora": peft.LoraConfig(**LORA),
    "dora": peft.LoraConfig(**LORA, use_dora=True, use_rslora=True),
    "embedding": peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False),
    "saved module": peft.LoraConfig(**LORA, modules_to_save=["lm_head"]),
    "ia3": peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
}


@pytest.fixture
def engine(serve, cpu_ipc):
    return serve(SGLang(llama().state_dict()))


def push(engine, model):
    with Rollout(engine.url, strict=True).step(model):
        pass


@pytest.mark.parametrize("name", CONFIGS)
def test_the_engine_gets_what_peft_would_merge_and_the_model_is_unchanged(engine, name):
    model, expected = trained(CONFIGS[name])
    before, tokens = copy.deepcopy(model.state_dict()), torch.arange(8)[None]
    logits = model(tokens).logits
    push(engine, model)
    assert_holds(engine, expected)
    assert any(not torch.equal(expected[key], one) for key, one in llama().state_dict().items())
    assert all(torch.equal(one, before[key]) for key, one in model.state_dict().items())
    assert torch.equal(model(tokens).logits, logits)


def test_an_adapter_that_is_merged_already_or_turned_off_is_not_added(engine):
    model, expected = trained(CONFIGS["lora"])
    with model.disable_adapter():
        push(engine, model)
    assert_holds(engine, llama().state_dict())
    model.merge_adapter()
    push(engine, model)
    assert_holds(engine, expected)


def test_wrappers_leave_no_trace_in_the_names(engine):
    model, expected = trained(CONFIGS["lora"])
    layers = model.get_base_model().model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1])
    push(engine, torch.compile(torch.nn.DataParallel(model).cpu()))
    assert_holds(engine, expected)


def test_a_paused_model_is_merged_from_its_backup(engine, tag):
    model, expected = trained(CONFIGS["dora"])
    trainer = offload(model, tag=tag)
    trainer.pause()
    push(engine, model)
    trainer.resume()
    assert_holds(engine, expected)


def test_prompt_learning_is_refused(engine):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="prompt-learning"):
        Rollout(engine.url).update_weights(peft.get_peft_model(llama(), config))
    assert engine.admitting


def test_two_ranks_of_fsdp2_push_a_merged_model_or_only_its_adapter(run_python, tmp_path):
    run_python(
        f"""
        import os, torch
        from torch.distributed.fsdp import fully_shard
        from tests.rlhf import doubles, lora_doubles
        from tests.rlhf.peft_models import assert_serves, llama, trained
        from tests.rlhf.test_adapters import CONFIGS
        from tms_integrations.rlhf import Rollout

        torch.set_num_threads(1)
        child = os.fork()
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group(
            "gloo", init_method="file://{tmp_path}/store", rank=int(not child), world_size=2
        )
        for name in ("saved module", "lora"):
            model, expected = trained(CONFIGS[name])
            for layer in model.get_base_model().model.layers:
                fully_shard(layer.self_attn.q_proj), fully_shard(layer)
            fully_shard(model)
            engine = lora_doubles.Vllm(llama(1).state_dict())
            url = doubles.Server(engine).url if child else None
            rollout = Rollout(url, checkpoint_dir="{tmp_path}/pushes")
            for _ in range(2):
                with rollout.step(model):
                    model(torch.arange(8)[None])  # which leaves the root's parameters gathered
            if child:
                assert_serves(engine, expected)
                assert engine.calls.count(engine.reload_route) == (1 if name == "lora" else 2)
                assert not engine.broken
        torch.distributed.barrier()
        os._exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        """,
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
