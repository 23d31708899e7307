"""What DDP and FSDP2 hide inside a model. Checked on torch 2.11 and 2.14."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from tms_integrations._torch.modes import DispatchMode


def is_fsdp2(module: torch.nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def fsdp2_tensors(module: Any) -> Iterator[tuple[str, object]]:
    """An FSDP2 module's flat shards, and the gradients that it holds between reductions.

    Values may be None.
    """
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has one group at most
    for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
        yield "partly reduced gradients", group._partial_reduce_output
        for one in group.fsdp_params:
            name = one._module_info.param_name
            yield name, one._sharded_param_data
            yield f"{name}.grad", one.unsharded_accumulated_grad
            yield f"{name}.grad", getattr(getattr(one, "_unsharded_param", None), "grad", None)


class _FirstArguments(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[torch.Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append(args[0])
        return args[0].new_empty(0)


def ddp_buckets(module: torch.nn.Module) -> list[torch.Tensor]:
    """The buffers in which DDP reduces gradients. Together they are as large as the gradients.

    torch only offers new tensors of their sizes, so this notes what it passes to `zeros_like`.
    """
    if not isinstance(module, DistributedDataParallel) or not hasattr(module, "reducer"):
        return []
    with _FirstArguments() as mode:
        module.reducer._get_zeros_like_grad_buckets()
    return list(mode.seen)
