"""A dispatch mode that tells which storages each torch operation reads or writes."""

import functools
from typing import Any

import torch

from tms_integrations._torch import modes
from tms_integrations._torch.tensors import storages_in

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


@functools.cache
def _touches_contents(op: Any) -> bool:
    name = modes.schema_of(op).name
    if op.is_view or name in _LEAVE_CONTENTS_ALONE:
        return False
    return torch.Tag.inplace_view not in op.tags or name.startswith("aten::resize")


class StorageWatcher(modes.DispatchMode):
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
        if not self.is_watching() or not modes.is_operator(func):
            return func(*args, **kwargs)
        if func.is_view:
            # In inference mode `to`, `reshape` and `contiguous` arrive whole. They are declared
            # as views but may copy, so watch the operators that they are made of.
            return modes.run_in_parts(self, func, args, kwargs)
        if _touches_contents(func):
            for storage in storages_in((args, kwargs)):
                self.touch(str(func), storage)
        result = func(*args, **kwargs)
        if not modes.schema_of(func).is_mutable:
            self.created(result)
        return result
