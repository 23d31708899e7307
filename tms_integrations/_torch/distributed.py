"""torch's private names for sharded tensors and wrapped modules."""

import sys

import torch


def local_shard(tensor: torch.Tensor) -> torch.Tensor | None:
    """A DTensor's part on this rank, or None for any other tensor.

    Unlike `to_local()`, this runs no operation, so the shard may be paused.
    Checked on torch 2.11 and 2.14.
    """
    module = sys.modules.get("torch.distributed.tensor")
    return tensor._local_tensor if module and isinstance(tensor, module.DTensor) else None


def checkpoint_tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """The module's state, named as it would be without `torch.compile` or data parallelism.

    Checked on torch 2.11 and 2.14.
    """
    wrapper = getattr(module, "_orig_mod", module)
    if isinstance(wrapper, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        module = wrapper.module
    # Without keep_vars, torch would run `detach` on tensors that may be paused.
    return [
        (name.replace("_orig_mod.", ""), value)
        for name, value in module.state_dict(keep_vars=True).items()
        if not name.endswith("_extra_state")
    ]
