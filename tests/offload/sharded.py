"""The checks of DDP and FSDP2 that each of two ranks makes."""

import functools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.offload import training
from tests.offload.training import Model, train
from tests.support import MiB, is_mapped
from tms_integrations import PausedMemoryError, offload, torch_memory_saver
from tms_integrations._torch.training import ddp_buckets


def fsdp2(model, **options):
    options["mesh"] = init_device_mesh(model.shift.device.type, (2,))
    for layer in model.layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def unsynchronised(model, optimizer, seed):
    model.set_requires_gradient_sync(seed % 2 == 1)
    return training.accumulate(model, optimizer, seed)


def then_evaluate(model, optimizer, seed):
    """A forward with no backward leaves FSDP2's root gathered."""
    loss = training.clear_after(model, optimizer, seed)
    with torch.no_grad():
        model(torch.arange(4, device=model.shift.device))
    return loss


MIXED = functools.partial(fsdp2, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
VIEWS = functools.partial(DistributedDataParallel, gradient_as_bucket_view=True)
CASES = [
    (DistributedDataParallel, training.clear_before),
    (VIEWS, training.clear_after),
    (VIEWS, training.accumulate),
    (fsdp2, training.clear_before),
    (fsdp2, training.accumulate),
    (fsdp2, then_evaluate),
    (MIXED, unsynchronised),
]


def check_all(device, _folder):
    seeds = range(10 * torch.distributed.get_rank(), 10 * torch.distributed.get_rank() + 6)
    for number, (wrap, loop) in enumerate(CASES):
        runs = []
        for pausing in False, True:
            model = wrap(Model().to(device))
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
            trainer = offload(model, optimizer, tag=f"case {number}") if pausing else None
            runs.append(train(model, optimizer, trainer, loop, seeds))
        assert runs[0] == runs[1], (number, runs)

        buckets = ddp_buckets(model)
        trainer.pause()
        assert not any(map(is_mapped, buckets))
        assert bool(buckets) == isinstance(model, DistributedDataParallel)
        assert torch_memory_saver.stats().untagged_bytes <= 200 * MiB
        with pytest.raises(PausedMemoryError):
            training.backward(model, 0)
        for use in model.state_dict, optimizer.state_dict, optimizer.step:
            with pytest.raises(PausedMemoryError):
                use()
        trainer.resume()
        train(model, optimizer, trainer, loop, range(2))
    print(f"checked {len(CASES)}", flush=True)  # one write, or the ranks' words could mix
