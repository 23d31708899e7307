"""Stands between a program and tensors whose memory is away or on its way.

While it is up, each tensor has a subclass of its own class, which asks before any use of the
contents. When it is down nothing is left of it, so training and torch.compile see plain tensors.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from tms_integrations._torch import holders, modes
from tms_integrations._torch.compiler import never_compiled
from tms_integrations._torch.tensors import own_storage, tensors_in

# Attributes and methods that neither read a tensor's contents nor give a way to them.
_HARMLESS = """__dir__ __hash__ __len__ _backward_hooks _is_view _version device dim dtype
    element_size get_device grad grad_dtype grad_fn is_complex is_conj is_contiguous is_cpu is_cuda
    is_floating_point is_inference is_leaf is_meta is_neg is_nested is_quantized is_sparse itemsize
    layout names nbytes ndim ndimension nelement numel register_hook requires_grad requires_grad_
    retains_grad shape size storage_offset stride"""
_HARMLESS_NAMES = frozenset(_HARMLESS.split())
# These give an address. That is allowed while paused, but waits for a transfer.
_ADDRESSES = frozenset(["data_ptr", "untyped_storage"])
_PRINTERS = frozenset(["__repr__", "__format__"])


class Guard:
    """`is_away` waits for any transfer. `require` raises, or else takes the guard down."""

    def __init__(self, tag: str, is_away: Callable[[], bool], require: Callable[[str], None]):
        self.is_up = False
        self._tag = tag
        self._is_away = is_away
        self._require = require
        self._subclasses: dict[type, type] = {}
        self._tensors: list[weakref.ref[torch.Tensor]] = []
        self._hooks: list[RemovableHandle] = []

    def put_up(self, tensors: Iterable[torch.Tensor], modules: Iterable[torch.nn.Module]) -> None:
        self.take_down()
        self.is_up = True
        for outer in tensors:
            for tensor in holders.with_inner_tensors(outer):
                if not hasattr(tensor, "_tms_guard"):
                    self._tensors.append(weakref.ref(tensor))
                    tensor.__class__ = self._subclass(type(tensor))
        # FSDP2 and compiled code must be stopped before they start, or they are left half way.
        hook = never_compiled(lambda *_: self._require("run the model"))
        self._hooks += [one.register_forward_pre_hook(hook, prepend=True) for one in modules]

    def take_down(self) -> None:
        self.is_up = False
        for tensor in self.tensors():
            _unguard(tensor)
        for hook in self._hooks:
            hook.remove()
        self._tensors, self._hooks = [], []

    def covers(self, storages: Collection[torch.UntypedStorage]) -> bool:
        """Whether guarded tensors are the only way to these storages: no view, no C++ holder."""
        with modes.no_torch_function():
            tensors = filter(holders.held_only_by_python, self.tensors())
            counts = Counter(map(own_storage, tensors))
        return all(counts[storage] == holders.tensor_count(storage) for storage in storages)

    def tensors(self) -> list[torch.Tensor]:
        alive = (reference() for reference in self._tensors)
        return [one for one in alive if one is not None and hasattr(one, "_tms_guard")]

    def _subclass(self, base: type) -> Any:
        if base not in self._subclasses:
            ask = self._ask
            body = {
                "__slots__": (),
                "__torch_function__": classmethod(lambda _, *args, **named: ask(*args, **named)),
                "_tms_guard": self,
            }
            self._subclasses[base] = type(base)(f"Offloaded{base.__name__}", (base,), body)
        return self._subclasses[base]

    @never_compiled
    def _ask(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", str(func))
        if name in ("__get__", "__set__", "__delete__"):
            name = getattr(func.__self__, "__name__", "an attribute")
        if name in _HARMLESS_NAMES or (name in _ADDRESSES and self._is_away()):
            with modes.no_subclass_torch_function():
                return func(*args, **(kwargs or {}))
        if name in _PRINTERS and self._is_away():
            return f"tensor(<paused, tag {self._tag!r}>, size={tuple(args[0].shape)})"
        self._require(f"use {name} on an offloaded tensor")
        for stray in tensors_in((args, kwargs)):  # made by code that calls type(tensor)(...)
            if getattr(stray, "_tms_guard", None) is self:
                _unguard(stray)
        return func(*args, **(kwargs or {}))


def _unguard(tensor: torch.Tensor) -> None:
    """Give the tensor its own class back, unless a signal handler has done so already."""
    if hasattr(kind := type(tensor), "_tms_guard"):
        tensor.__class__ = kind.__bases__[0]
