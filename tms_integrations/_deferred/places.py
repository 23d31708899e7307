"""Which storages are deferred. The mark is on the storage, so that every view shares it."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import torch

from tms_integrations._native import Archive


class Pack:
    """The file that one `pack()` wrote."""

    def __init__(self, archive: Archive, pieces: int) -> None:
        self.archive = archive
        self.pieces = pieces


@dataclass(frozen=True)
class Slot:
    """Where a packed storage's bytes are."""

    pack: Pack
    index: int


class Group:
    """All that one `deferred()` block holds."""

    def __init__(self) -> None:
        # By id, as tensors compare by value. Only tensors that wear a deferred class are here.
        self.tensors: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Place:
    group: Group
    device: torch.device  # the CUDA device that the storage's tensors report
    slot: Slot | None = None  # set once packed


places: weakref.WeakKeyDictionary[torch.UntypedStorage, Place] = weakref.WeakKeyDictionary()


def cpu_storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """Return the storage of a dense CPU tensor, the only kind that can be deferred."""
    with torch._C.DisableTorchFunction():
        dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
        wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if tensor.is_cpu and dense and not wrapper and torch._C._has_storage(tensor):
            return tensor.untyped_storage()
    return None


def place_of(tensor: torch.Tensor) -> Place | None:
    storage = cpu_storage(tensor)
    return None if storage is None else places.get(storage)
