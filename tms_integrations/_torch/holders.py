"""Who refers to a storage, and pointing them at another. Checked on torch 2.11 and 2.14."""

from collections.abc import Collection, Iterable
from typing import Any

import torch

from tms_integrations._base.objects import instances_of
from tms_integrations._torch.modes import no_torch_function
from tms_integrations._torch.tensors import forbid_access, own_storage


def with_inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor, and those inside it if it is a wrapper such as DTensor."""
    found = [tensor]
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                found += with_inner_tensors(inner)
    return found


def version_of(tensor: torch.Tensor) -> list[int]:
    """Changes with each in-place operation on the tensor, or on one inside it."""
    return [one._version for one in with_inner_tensors(tensor) if not one.is_inference()]


def tensor_count(storage: torch.UntypedStorage) -> int:
    """How many tensors lie on a storage, including those that only torch's C++ can see."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` itself is one user


def held_only_by_python(tensor: torch.Tensor) -> bool:
    """False if torch's C++, or a DLPack capsule, also refers to this very tensor."""
    return bool(tensor._use_count() == 1)  # type: ignore[attr-defined]


def tensors_on(
    storages: Collection[torch.UntypedStorage], known: Collection[torch.Tensor]
) -> dict[torch.UntypedStorage, list[torch.Tensor]]:
    """Every tensor that Python can reach on each storage. Slow: it looks at all objects."""
    found: dict[torch.UntypedStorage, dict[int, torch.Tensor]] = {one: {} for one in storages}
    tracked = instances_of(torch.Tensor)
    with no_torch_function():
        for tensor in (*known, *tracked):
            for one in (tensor, tensor._base):
                if one is not None and (storage := own_storage(one)) in found:
                    found[storage][id(one)] = one
    return {storage: list(tensors.values()) for storage, tensors in found.items()}


def point_at(tensor: torch.Tensor, storage: torch.UntypedStorage) -> None:
    """Give a tensor another storage. Its identity, geometry and autograd state stay."""
    with no_torch_function(), torch.inference_mode(tensor.is_inference()):
        twin = torch.empty(0, dtype=tensor.dtype, device=storage.device)
        twin.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        torch._C._set_conj(twin, tensor.is_conj())
        torch._C._set_neg(twin, tensor.is_neg())
        tensor.data = twin


class Detour:
    """Points tensors at a storage that raises RuntimeError when anything asks for its address.

    That stops what no Python override sees, such as `torch.tensor(x)` or a C++ extension.
    torch 2.11 cannot take the mark off a storage again, so it is not put on the real ones.
    """

    def __init__(self, tensors: Iterable[torch.Tensor], message: str) -> None:
        with no_torch_function():
            self._pairs = [(one, one.data) for one in tensors if own_storage(one) is not None]
        self._message = message

    def begin(self) -> None:
        storages: dict[torch.device, Any] = {}
        pairs = self._pairs
        for tensor, alias in pairs:
            if alias.device not in storages:
                storages[alias.device] = torch._C._construct_storage_from_data_pointer(
                    alias.data_ptr(), alias.device, 2**62
                )
            point_at(tensor, storages[alias.device])
        for storage in storages.values():
            storage._tms_unreadable = True
            forbid_access(storage, self._message)
        if not self._pairs:  # A signal handler has called `end` half way through.
            self._pairs = pairs
            self.end()

    def end(self) -> None:
        """Any thread may call this, also more than once, but only one at a time."""
        with no_torch_function():
            for tensor, alias in self._pairs:
                tensor.data = alias
        self._pairs = []  # while they live, the aliases count as other holders of the storages
