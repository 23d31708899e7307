"""A dispatch mode that tells which storages each torch operation reads or writes."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

# These take a tensor for its shape, type or address alone, although they return no view of it.
_LEAVE_CONTENTS_ALONE = frozenset(
    f"aten::{name}"
    for name in [
        "empty_like",
        "zeros_like",
        "ones_like",
        "full_like",
        "rand_like",
        "randn_like",
        "randint_like",
        "new_empty",
        "new_empty_strided",
        "new_zeros",
        "new_ones",
        "new_full",
        "set_",
        "_unsafe_view",
        "is_pinned",
        "is_same_size",
        "is_set_to",
        "record_stream",
        "_has_compatible_shallow_copy_type",
    ]
)


def storages_in(value: object) -> Iterator[torch.UntypedStorage]:
    """Yield the storages of the non-empty tensors in nested lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        with torch._C.DisableTorchFunction():
            found = _storages_of(value)
        yield from found
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from storages_in(item)


def _storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    if tensor.is_meta or tensor.numel() == 0:
        return []
    if hasattr(tensor, "__tensor_flatten__"):  # a wrapper, such as DTensor
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        parts = []
    elif tensor.layout == torch.sparse_coo:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    else:
        return [tensor.untyped_storage()] if torch._C._has_storage(tensor) else []
    return list(storages_in(parts))


@functools.cache
def _touches_contents(op: OpOverload) -> bool:
    name = op._schema.name
    if op.is_view or name in _LEAVE_CONTENTS_ALONE:
        return False
    return torch.Tag.inplace_view not in op.tags or name.startswith("aten::resize")


class StorageWatcher(TorchDispatchMode):
    """Calls `touch` before each operation, and `created` after it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise torch.compile would fall back to eager: watching must not change what runs.
        return True

    def is_watching(self) -> bool:
        return True

    def touch(self, operation: str, storage: torch.UntypedStorage) -> None:
        raise NotImplementedError

    def created(self, result: object) -> None:
        """Take note of the result of an operation that is not a view."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self.is_watching() or not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        if func.is_view:
            return self._run_view(func, args, kwargs)
        if _touches_contents(func):
            for storage in storages_in((args, kwargs)):
                self.touch(str(func), storage)
        result = func(*args, **kwargs)
        if not func._schema.is_mutable:
            self.created(result)
        return result

    def _run_view(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        # In inference mode `to`, `reshape` and `contiguous` arrive whole. They are declared as
        # views but may copy, so watch what they are made of.
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if not op.has_kernel_for_dispatch_key(composite):
            return op(*args, **kwargs)
        _push_mode(self)
        try:
            return op.decompose(*args, **kwargs)
        finally:
            _pop_mode()
