"""The class that a deferred tensor wears where no mode is active, and the search for them.

Inside the block tensors keep their own class, because much code tests for it exactly: for one,
a subclass of `nn.Parameter` can only be made from a plain tensor.
"""

from __future__ import annotations

import functools
import gc
from typing import Any

import torch

from tms_integrations._deferred.emulation import emulate
from tms_integrations._deferred.places import Group, place_of
from tms_integrations._deferred.rules import name_of, tensor_arguments, tensors_in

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
            dress(tensor)
        return result


def call(group: Group | None, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`emulate`, for arguments that may wear the deferred class."""
    if not any(isinstance(tensor, _Deferred) for tensor in tensor_arguments(args, kwargs)):
        return emulate(group, func, args, kwargs)
    name = name_of(func)
    if name in _NEED_THE_OWN_CLASS:
        undress(args[0])
    try:
        with torch._C.DisableTorchFunctionSubclass():
            return emulate(group, func, args, kwargs)
    finally:
        if name in _NEED_THE_OWN_CLASS or name in ("data.__set__", "set_"):
            dress(args[0])


@functools.cache
def _deferred_class(own_class: type[torch.Tensor]) -> type:
    members = {"__slots__": (), "own_class": own_class, "__module__": __name__}
    return type(f"Deferred{own_class.__name__}", (_Deferred, own_class), members)


def dress(tensor: torch.Tensor) -> None:
    """Give the tensor the class that its storage calls for."""
    place = place_of(tensor)
    if place is None:
        undress(tensor)
        return
    if not isinstance(tensor, _Deferred):
        tensor.__class__ = _deferred_class(type(tensor))
    place.group.tensors[id(tensor)] = tensor


def undress(tensor: torch.Tensor) -> None:
    if isinstance(tensor, _Deferred):
        # `nn.Parameter(t)` only sets this flag if `t` is of a class that it does not know.
        flagged = tensor.own_class is torch.Tensor and vars(tensor).pop("_is_param", False)
        plain: Any = torch.nn.Parameter if flagged else tensor.own_class
        tensor.__class__ = plain


def gather(group: Group) -> list[torch.Tensor]:
    """Find and dress every tensor of the group.

    Some tensors come about without a call that a mode can see (`nn.Parameter` makes one), so this
    asks the garbage collector. `group.tensors` remembers those that `gc.freeze()` hides later.
    """
    candidates = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    candidates += group.tensors.values()
    found: dict[int, torch.Tensor] = {}
    while candidates:
        tensor = candidates.pop()
        place = place_of(tensor)
        if place is None or place.group is not group or id(tensor) in found:
            continue
        dress(tensor)
        found[id(tensor)] = tensor
        # These two may exist in C++ alone. Asking for a gradient also marks it as deferred.
        candidates += tensors_in([tensor._base, tensor.grad if tensor.is_leaf else None])
    return list(found.values())
