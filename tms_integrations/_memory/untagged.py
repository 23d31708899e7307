"""Finds the largest GPU tensors outside any tag, and the names by which the program knows them."""

import gc
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from tms_integrations._base.objects import instances_of
from tms_integrations._memory.figures import UntaggedTensor
from tms_integrations._memory.sharing import holder
from tms_integrations._native import registry
from tms_integrations._torch.tensors import storages_in

_Named = Iterator[tuple[str, Any]]


def largest(count: int) -> tuple[UntaggedTensor, ...]:
    """Looks at every object of the process, so it is slow. Views count as one tensor."""
    objects = gc.get_objects()
    tensors = instances_of(torch.Tensor, objects)
    found: dict[int, UntaggedTensor] = {}  # by the address of the storage; the first name wins
    sources = (_in_modules(objects), _in_variables(objects), (("", one) for one in tensors))
    for name, tensor in (pair for source in sources for pair in source):
        if not issubclass(type(tensor), torch.Tensor) or not tensor.is_cuda:
            continue
        has_grad = tensor.is_leaf and tensor.grad is not None
        for label, one in [(name, tensor), *[(name and f"{name}.grad", tensor.grad)] * has_grad]:
            for storage in storages_in(one):
                if storage.data_ptr() not in found and _is_ordinary(storage.data_ptr()):
                    described = label or "(no name)", storage.nbytes(), tuple(one.shape)
                    found[storage.data_ptr()] = UntaggedTensor(*described, str(one.dtype))
    return tuple(sorted(found.values(), key=lambda one: -one.nbytes)[:count])


def _is_ordinary(address: int) -> bool:
    return not (registry.owns(address) or holder.is_imported(address))


def _in_modules(objects: list[Any]) -> _Named:
    """Parameters and buffers by their path in the outermost module, then optimizers' state."""
    modules = [one for one in instances_of(torch.nn.Module, objects) if "_modules" in vars(one)]
    inner = {id(child) for module in modules for child in module.children()}
    names: dict[int, str] = {}
    for root in (module for module in modules if id(module) not in inner):
        for path, tensor in (*root.named_parameters(), *root.named_buffers()):
            yield names.setdefault(id(tensor), f"{type(root).__name__}.{path}"), tensor
    for optimizer in instances_of(torch.optim.Optimizer, objects):
        for parameter, state in [*getattr(optimizer, "state", {}).items()]:
            owner = names.get(id(parameter), "a parameter")
            for key, value in state.items() if isinstance(state, dict) else ():
                yield f"{type(optimizer).__name__}'s {key} of {owner}", value


def _in_variables(objects: list[Any]) -> _Named:
    """The callers' variables, then any module's globals, object's attributes or dict's keys."""
    frame: FrameType | None = sys._getframe()
    scopes = []
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("tms_integrations"):
            scopes += [frame.f_locals, frame.f_globals]
        frame = frame.f_back
    for scope in scopes:
        for name, value in [*scope.items()]:
            yield name, value
            if type(value) in (list, tuple):
                yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
            elif isinstance(attributes := getattr(value, "__dict__", None), dict):
                yield from ((f"{name}.{key}", item) for key, item in [*attributes.items()])
    for scope in (one for one in objects if type(one) is dict):
        yield from ((key, value) for key, value in [*scope.items()] if type(key) is str)
