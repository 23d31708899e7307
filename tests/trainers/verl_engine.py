"""What each of two ranks does with verl's real FSDP2 engine. TMS_OFFLOAD has to be on."""

import sys
from unittest.mock import MagicMock

import torch
import torch.distributed as dist

from tests.offload.training import local
from tests.support import MiB, is_mapped
from tests.trainers.models import TOKENS, write_llama
from tms_integrations import torch_memory_saver


def make_engine(path, offloading, **model_options):
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
    from verl.workers.engine import FSDPEngineWithLMHead

    torch.manual_seed(0)
    eager = {"attn_implementation": "eager"}
    engine = FSDPEngineWithLMHead(
        HFModelConfig(path=path, use_remove_padding=False, override_config=eager, **model_options),
        FSDPEngineConfig(
            strategy="fsdp2",
            param_offload=offloading,
            optimizer_offload=offloading,
            use_torch_compile=False,
        ),
        FSDPOptimizerConfig(lr=1e-2, total_training_steps=10),
        CheckpointConfig(),
    )
    engine.initialize()
    return engine


def batch(seed):
    from verl.utils import tensordict_utils

    def nested(rows):
        return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)

    random = torch.Generator().manual_seed(seed * 2 + dist.get_rank())
    tokens = torch.randperm(TOKENS, generator=random)[:64].view(4, 16)
    return tensordict_utils.get_tensordict(
        {
            "input_ids": nested(tokens),
            "position_ids": nested(torch.arange(16).repeat(4, 1)),
            "loss_mask": nested(torch.ones_like(tokens)),
        },
        {
            "use_remove_padding": False,
            "use_dynamic_bsz": False,
            "micro_batch_size_per_gpu": 2,
            "temperature": 1.0,
        },
    )


def likelihood(model_output, **_):
    return -model_output["log_probs"].values().float().mean(), {}


def resident(engine):
    moments = [state["exp_avg"] for state in engine.optimizer.state.values() if state]
    return {is_mapped(local(one)) for one in (*engine.module.parameters(), *moments)}


def exercise(engine, folder, between):
    """Returns the losses and the exported weights. `between` is called when the engine is idle."""

    def step(seed):
        with engine.train_mode():
            output = engine.train_batch(batch(seed), likelihood)
        between()
        return output["loss"]

    losses = [step(0), step(1)]
    with engine.eval_mode():
        losses.append(engine.infer_batch(batch(2), likelihood)["loss"])
    engine.save_checkpoint(folder)
    between()
    later = [step(3), step(4)]
    engine.load_checkpoint(folder, del_local_after_load=False)
    between()
    assert [step(3), step(4)] == later

    whole = dict(engine.get_per_tensor_param(base_sync_done=True)[0])
    shards = {f"shard {name}": one for name, one, _ in engine.get_per_tensor_param_shard()[0]}
    between()
    return losses + later, {name: one.cpu() for name, one in (whole | shards).items()}


def run_verl_on_the_cpu():
    """verl knows only accelerators. Its engine's requests for "cuda" still reach the plugin."""
    from verl.utils import device

    functions = {"get_device_name": "cpu", "get_device_id": "cpu", "get_torch_device": MagicMock()}
    for name, result in functions.items():
        setattr(device, name, lambda result=result: result)
    from verl.workers.engine import base, fsdp

    base.get_device_name = lambda: "cuda"
    fsdp.transformer_impl.log_gpu_memory_usage = MagicMock()


def check(device, folder):
    sys.modules["trl"] = None  # if TRL is installed, verl imports a class that TRL 1.20 lacks
    if device == "cpu":
        run_verl_on_the_cpu()
    from verl.workers.engine import fsdp

    if dist.get_rank() == 0:
        write_llama(f"{folder}/model")
    dist.barrier()
    to = fsdp.FSDPEngine.to

    for number, options in enumerate([{}, {"lora_rank": 4, "lora": {"merge": True}}]):
        fsdp.FSDPEngine.to = to.__wrapped__  # verl's own, which has nothing to do here
        plain = make_engine(f"{folder}/model", False, **options)
        expected, weights = exercise(plain, f"{folder}/plain{number}", lambda: None)
        del plain
        fsdp.FSDPEngine.to = to
        engine = make_engine(f"{folder}/model", True, **options)

        def assert_paused(engine=engine, tag=f"verl {number}"):
            stats = torch_memory_saver.stats()
            assert resident(engine) == {False} and stats[tag].state == "paused"
            assert stats.untagged_bytes <= 200 * MiB

        losses, exported = exercise(engine, f"{folder}/ours{number}", assert_paused)
        assert losses == expected, (losses, expected)
        assert exported.keys() == weights.keys()
        assert all(torch.equal(exported[name], weights[name]) for name in weights)
    print("same as without", losses, flush=True)
