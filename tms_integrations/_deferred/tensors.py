"""The class that a deferred tensor has after the block, and the search for such tensors.

Inside the block tensors keep their own class, because much code tests for it exactly: for one,
a subclass of `nn.Parameter` can only be made from a plain tensor.
"""

import functools
from typing import Any

import torch

from tms_integrations._base.objects import instances_of
from tms_integrations._deferred.emulation import emulate
from tms_integrations._deferred.places import Group, place_of
from tms_integrations._deferred.rules import name_of, tensor_arguments
from tms_integrations._torch import modes
from tms_integrations._torch.tensors import base_of, take_parameter_flag, tensors_in

_NEED_THE_OWN_CLASS = frozenset(["__deepcopy__", "__reduce_ex__", "__format__"])


class _Deferred:
    __slots__ = ()
    own_class: type[torch.Tensor]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = call(None, func, args, kwargs or {})
        for tensor in tensors_in(result):
            set_deferred_class(tensor)
        return result


def call(group: Group | None, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`emulate`, for arguments that may have the deferred class."""
    if not any(isinstance(tensor, _Deferred) for tensor in tensor_arguments(args, kwargs)):
        return emulate(group, func, args, kwargs)
    name = name_of(func)
    if name in _NEED_THE_OWN_CLASS:
        restore_own_class(args[0])
    try:
        with modes.no_subclass_torch_function():
            return emulate(group, func, args, kwargs)
    finally:
        if name in _NEED_THE_OWN_CLASS or name in ("data.__set__", "set_"):
            set_deferred_class(args[0])


@functools.cache
def _deferred_class(own_class: type[torch.Tensor]) -> type:
    members = {"__slots__": (), "own_class": own_class, "__module__": __name__}
    return type(f"Deferred{own_class.__name__}", (_Deferred, own_class), members)


def set_deferred_class(tensor: torch.Tensor) -> None:
    """Give the tensor the deferred class if its storage is deferred, and else its own class."""
    place = place_of(tensor)
    if place is None:
        restore_own_class(tensor)
        return
    if not isinstance(tensor, _Deferred):
        tensor.__class__ = _deferred_class(type(tensor))
    place.group.tensors[id(tensor)] = tensor


def restore_own_class(tensor: torch.Tensor) -> None:
    if isinstance(tensor, _Deferred):
        flagged = tensor.own_class is torch.Tensor and take_parameter_flag(tensor)
        plain: Any = torch.nn.Parameter if flagged else tensor.own_class
        tensor.__class__ = plain


def gather(group: Group) -> list[torch.Tensor]:
    """Find every tensor of the group, and give it the deferred class.

    Some tensors come about without a call that a mode can see (`nn.Parameter` makes one), so this
    asks the garbage collector. `group.tensors` remembers those that `gc.freeze()` hides later.
    """
    candidates = instances_of(torch.Tensor)
    candidates += group.tensors.values()
    found: dict[int, torch.Tensor] = {}
    while candidates:
        tensor = candidates.pop()
        place = place_of(tensor)
        if place is None or place.group is not group or id(tensor) in found:
            continue
        set_deferred_class(tensor)
        found[id(tensor)] = tensor
        # These two may exist in C++ alone. Asking for a gradient also marks it as deferred.
        candidates += tensors_in([base_of(tensor), tensor.grad if tensor.is_leaf else None])
    return list(found.values())
