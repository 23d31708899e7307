"""The storages that this process has offered to others."""

import itertools
import os
import secrets
import weakref
from typing import NamedTuple, TypedDict

import torch

from tms_integrations import settings
from tms_integrations._memory import tags
from tms_integrations._native import registry
from tms_integrations._torch.gpus import gpu_uuid
from tms_integrations.errors import MemorySaverError


class StorageOffer(TypedDict):
    """What another process needs to open a storage. It stays valid while the storage lives."""

    owner: str  # names the owner's socket
    pid: int
    gpu: str  # its UUID, because processes number their GPUs differently
    number: int
    address: int  # in the owner
    nbytes: int
    writable: bool


class Offered(NamedTuple):
    storage: torch.UntypedStorage
    tag: str


_counter = itertools.count(1)
_numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
# Storages that were sent and have not arrived, by ticket. Their senders may have deleted them.
in_flight: dict[int, torch.UntypedStorage] = {}
_names: dict[int, str] = {}  # by pid, so that a forked child gets its own


def own_name() -> str:
    return _names.setdefault(os.getpid(), secrets.token_hex(16))


def _active_segment(storage: torch.UntypedStorage) -> registry.Segment:
    segment = registry.segment_at(storage.data_ptr())
    if segment is None:
        raise ValueError("this tensor was not allocated in a region, so it cannot be shared")
    if segment.paused:  # in whole-process mode, a paused tag can have newer memory that is not
        tags.require_active(segment.tag, "send a tensor to another process")
    return segment


def make(storage: torch.UntypedStorage, writable: bool) -> StorageOffer:
    if not storage.is_cuda:
        raise ValueError(f"only GPU memory can be shared, and this tensor is on {storage.device}")
    segment = _active_segment(storage)
    if not settings.SHARING.get():
        raise MemorySaverError(
            f"cannot share a tensor of tag {segment.tag!r}, because {settings.SHARING.variable} "
            "is off. Unset it, or send a copy that was made inside disable()"
        )
    number = _numbers.setdefault(storage, next(_counter))
    _storages[number] = storage
    return StorageOffer(
        owner=own_name(),
        pid=os.getpid(),
        gpu=gpu_uuid(segment.device),
        number=number,
        address=storage.data_ptr(),
        nbytes=storage.nbytes(),
        writable=writable,
    )


def find(number: int, address: int, nbytes: int) -> Offered:
    """The storage that an offer names, if it can be opened now."""
    storage = _storages.get(number)
    if storage is None or (storage.data_ptr(), storage.nbytes()) != (address, nbytes):
        raise MemorySaverError("the tensor has been deleted or resized since it was sent")
    return Offered(storage, _active_segment(storage).tag)


def was_offered(storage: torch.UntypedStorage) -> bool:
    return storage in _numbers


def keep_in_flight(storage: torch.UntypedStorage) -> int:
    """Keep a storage alive until its receiver hands in the ticket that this returns."""
    in_flight[ticket := next(_counter)] = storage
    return ticket
