"""torch's private names for sharded tensors and wrapped modules."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch

_DATA_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # where a wrapper keeps its module


def local_shard(tensor: torch.Tensor) -> torch.Tensor | None:
    """A DTensor's part on this rank, or None for any other tensor.

    Unlike `to_local()`, this runs no operation, so the shard may be paused.
    Checked on torch 2.11 and 2.14.
    """
    module = sys.modules.get("torch.distributed.tensor")
    return tensor._local_tensor if module and isinstance(tensor, module.DTensor) else None


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside any wrappers for compiling, data parallelism or activation checkpoints.

    Checked on torch 2.11 and 2.14, as are the functions below.
    """
    if isinstance(module, _DATA_PARALLEL):
        return unwrapped(module.module)
    inner = (module._modules.get(name) for name in _WRAPPED)
    return next((unwrapped(one) for one in inner if one is not None), module)


def _plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def checkpoint_tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """The module's state, named as it would be without those wrappers."""
    while (inner := _inside_data_parallel(module)) is not None:
        module = inner
    # Without keep_vars, torch would run `detach` on tensors that may be paused.
    state = module.state_dict(keep_vars=True)
    return [(_plain_name(name), state[name]) for name in state if not name.endswith("_extra_state")]


def _inside_data_parallel(module: torch.nn.Module) -> torch.nn.Module | None:
    wrapper = getattr(module, "_orig_mod", module)
    return wrapper.module if isinstance(wrapper, _DATA_PARALLEL) else None


def checkpoint_modules(module: torch.nn.Module, leaves: tuple[type, ...] = ()) -> dict[str, Any]:
    """All modules, without wrappers and under the names that `checkpoint_tensors` uses.

    What is inside a module of one of the classes `leaves` is left out.
    """
    found = {}

    def visit(name: str, one: torch.nn.Module) -> None:
        found[name] = one  # An inner module replaces its wrapper.
        for key, child in () if isinstance(one, leaves) else one._modules.items():
            if child is not None:
                visit(name if key in _WRAPPED else f"{name}.{key}".lstrip("."), child)

    visit("", unwrapped(module))
    return found


def own_state(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """The module's part of a state dict, without its children's. This runs no hook."""
    pairs = (*module._parameters.items(), *module._buffers.items())
    unsaved = module._non_persistent_buffers_set
    return [(name, one) for name, one in pairs if one is not None and name not in unsaved]


def shallow_copy(module: torch.nn.Module) -> Any:
    """A copy with lists, dicts and sets of its own, which hold the same children and tensors."""
    twin = object.__new__(type(module))
    vars(twin).update(
        (name, copy.copy(value) if type(value) in (list, dict, set) else value)
        for name, value in vars(module).items()
    )
    twin._modules = dict(module._modules)
    return twin


def copy_of_module(module: torch.nn.Module, copy_tensor: Callable[[Any], torch.Tensor]) -> Any:
    """A copy without hooks, whose tensors come from `copy_tensor`.

    copy.deepcopy would follow the hooks into FSDP2's state, and read tensors that may be paused.
    """
    module = unwrapped(module)
    twin = shallow_copy(module)
    vars(twin).update((name, {}) for name in vars(module) if name.endswith("_hooks"))
    twin._modules = {
        name: one if one is None else copy_of_module(one, copy_tensor)
        for name, one in module._modules.items()
    }
    twin._buffers = {
        name: one if one is None else copy_tensor(one) for name, one in module._buffers.items()
    }
    twin._parameters = {
        name: one if one is None else torch.nn.Parameter(copy_tensor(one), requires_grad=False)
        for name, one in module._parameters.items()
    }
    return twin


def default_store() -> Any:
    """The key-value store of the default process group. Checked on torch 2.11 and 2.14."""
    return torch.distributed.distributed_c10d._get_default_store()
