"""Which storages are deferred. The mark is on the storage, so that every view shares it."""

import weakref
from dataclasses import dataclass

import torch

from tms_integrations._native.archive import Archive
from tms_integrations._torch import modes
from tms_integrations._torch.tensors import own_storage


@dataclass(frozen=True)
class Slot:
    """Where on disk a storage's bytes are, after `Held.pack()`."""

    archive: Archive
    index: int


class Group:
    """All that one `deferred()` block holds."""

    def __init__(self) -> None:
        # The tensors that have a deferred class. The key is the id, as tensors compare by value.
        self.tensors: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Place:
    group: Group
    device: torch.device  # the CUDA device that the storage's tensors report
    slot: Slot | None = None  # set once the bytes are on disk


places: weakref.WeakKeyDictionary[torch.UntypedStorage, Place] = weakref.WeakKeyDictionary()


def cpu_storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """Return the storage of a dense CPU tensor, the only kind that can be deferred."""
    with modes.no_torch_function():
        dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
        return own_storage(tensor) if tensor.is_cpu and dense else None


def place_of(tensor: torch.Tensor) -> Place | None:
    storage = cpu_storage(tensor)
    return None if storage is None else places.get(storage)
