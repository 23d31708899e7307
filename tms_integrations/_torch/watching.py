"""A tensor subclass that records whether anything used it. Checked on torch 2.11 and 2.14."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# `__get__` is the name that torch reports for every property.
_METADATA = {"__get__", "__len__", "dim", "element_size", "is_contiguous", "numel"}


@dataclass
class Use:
    seen: bool = False  # something asked about the tensor, if only for its shape
    read: bool = False  # an operation on its values has succeeded


class _Watched(torch.Tensor):
    use: Use
    known_shape: torch.Size

    # Loaders ask for the shape several times, and these two are much quicker than the general way.
    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        self.use.seen = True
        return self.known_shape

    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return self.shape if dim is None else self.shape[dim]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # A pytree walk would take longer than most of these calls.
        uses = []
        for argument in (*args, *kwargs.values()) if kwargs else args:
            for leaf in argument if isinstance(argument, (list, tuple)) else (argument,):
                if type(leaf) is _Watched:
                    leaf.use.seen = True
                    uses.append(leaf.use)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") not in _METADATA or isinstance(result, torch.Tensor):
            for use in uses:
                use.read = True
        return result


def watch(tensor: torch.Tensor, use: Use) -> torch.Tensor:
    """A view of `tensor` that fills in `use`, from any thread. Its results are plain tensors."""
    watched = tensor.as_subclass(_Watched)
    watched.use, watched.known_shape = use, tensor.shape
    return watched
