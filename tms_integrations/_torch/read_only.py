"""Tensors that raise when Python code would write their memory. Checked on torch 2.11 and 2.14."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

from tms_integrations._torch import modes
from tms_integrations._torch.tensors import own_storage, tensors_in
from tms_integrations.errors import MemorySaverError

# The commonest uses in a forward pass. None of them writes, or returns a view.
_READERS = frozenset(
    [torch.nn.functional.linear, torch.Tensor.mul, torch.Tensor.__mul__]
    + [getattr(torch.Tensor, name).__get__ for name in ("device", "dtype", "requires_grad")]
)
_OPERATORS = "add and div floordiv lshift mod mul or pow rshift sub truediv xor"
_COLLECTIVES = "all_gather_into_tensor all_reduce broadcast irecv recv reduce scatter"
# These write to their first argument, as does every function whose name ends in one underscore.
_WRITERS = frozenset(
    ["__setitem__", *(f"__i{name}__" for name in _OPERATORS.split()), *_COLLECTIVES.split()]
)


class ReadOnly(torch.Tensor):
    """A tensor that an engine shares. Its views are read-only too, and all else is plain."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with modes.no_subclass_torch_function():
            if torch.compiler.is_compiling() or func in _READERS:
                return func(*args, **kwargs)
            if change := _change(func, args, kwargs):
                raise MemorySaverError(
                    f"cannot {change} a weight that is shared with an engine, which is serving "
                    "from the same memory. To merge an adapter or to change the base, do that on "
                    "a copy.deepcopy() of the model, or on one that is loaded anew"
                )
            given = args, kwargs
            if modes.is_operator(func):
                # torch 2.11 first runs compiled code in a mode that fails on any subclass.
                args, kwargs = _pytree.tree_map_only(ReadOnly, _unchecked, given)
            return _with_read_only_views(func(*args, **kwargs), given)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._plain(torch.Tensor.clone)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain(torch.Tensor.detach).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def _plain(self, make: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        with modes.no_subclass_torch_function():
            plain = make(self)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(plain, requires_grad=False) if is_parameter else plain


def give_memory(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Put this very object on the memory of `values`, even if it is on the meta device."""
    with modes.no_subclass_torch_function():
        tensor.grad = None
        if tensor.is_meta:
            torch._C._swap_tensor_impl(tensor, values.detach().requires_grad_(tensor.requires_grad))
        else:
            tensor.data = values


def make_read_only(parameter: torch.Tensor) -> None:
    """Freeze a parameter, and change its class in place."""
    parameter.requires_grad_(False)
    parameter.__class__ = ReadOnly
    vars(parameter)["_is_param"] = True  # This makes it count as an nn.Parameter.
    _spare_in_ddp()


@functools.cache
def _spare_in_ddp() -> None:
    """DDP starts by writing rank 0's parameters to every rank's, in C++, which asks no subclass."""
    from torch.distributed import utils

    broadcast = utils._sync_params_and_buffers

    def broadcast_writable(group: Any, tensors: list[torch.Tensor], *args: Any) -> None:
        broadcast(group, [one for one in tensors if not isinstance(one, ReadOnly)], *args)

    utils._sync_params_and_buffers = broadcast_writable  # type: ignore[assignment]


def _change(func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    """How the call would change a read-only tensor, as a verb. None if it would not."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if name == "__set__":
        name = f"set {func.__self__.__name__}"
    if name in ("requires_grad_", "set requires_grad"):
        return "train" if all([*args[1:], *kwargs.values()]) else None
    if name == "set data":
        return "replace, cast or move" if _layout(args[0]) != _layout(args[1]) else None
    in_place = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
    written = [*args, *kwargs.values()][:1] if in_place or kwargs.get("inplace") else []
    if name == "embedding" and kwargs.get("max_norm") is not None:
        written.append(args[1])
    if "out" in kwargs:
        written.append(kwargs["out"])
    writes = written and any(isinstance(one, ReadOnly) for one in tensors_in(written))
    return f"write with {name} to" if writes else None


def _unchecked(tensor: torch.Tensor) -> torch.Tensor:
    return torch.Tensor._make_subclass(torch.Tensor, tensor)  # type: ignore[arg-type]


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _with_read_only_views(result: Any, arguments: Any) -> Any:
    if type(result) in (tuple, list):
        return type(result)(_with_read_only_views(one, arguments) for one in result)
    if type(result) is not torch.Tensor:
        return result
    shared = [own_storage(one) for one in tensors_in(arguments) if isinstance(one, ReadOnly)]
    return result.as_subclass(ReadOnly) if own_storage(result) in shared else result
