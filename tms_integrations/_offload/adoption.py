"""Gives storages new memory inside a tag. Every tensor on a storage follows it."""

import contextlib
import weakref
from collections.abc import Collection
from typing import NamedTuple

import torch

from tms_integrations import _memory
from tms_integrations._base.log import warn_once
from tms_integrations._offload.inventory import Entry
from tms_integrations._torch import holders

Storage = torch.UntypedStorage

# The old memory is returned to the driver whenever this much of it has gathered.
_TRIM_BYTES = 8 * 2**20
_NAMES_SHOWN = 10


class _Home(NamedTuple):
    tag: str
    address: int


_homes: "weakref.WeakKeyDictionary[Storage, _Home]" = weakref.WeakKeyDictionary()


def adopted_by(tag: str) -> list[Storage]:
    return [storage for storage in list(_homes) if _owner(storage) == tag]


def _owner(storage: Storage) -> str | None:
    home = _homes.get(storage)
    return home.tag if home and home.address == storage.data_ptr() else None


class AdoptionNeededError(Exception):
    pass


def adopt(
    entries: Collection[Entry],
    tag: str,
    own_tags: Collection[str],
    device_type: str,
    *,
    allowed: bool,
) -> list[Storage]:
    """Adopt into `tag` the entries' storages on that kind of device, unless `own_tags` have them.

    Returns those for which the GPU has no room at the moment. Others that cannot be adopted are
    named in a warning. If `allowed` is false, this raises `AdoptionNeededError` rather than adopt.
    """
    names: dict[Storage, str] = {}
    refused: dict[str, str] = {}
    for name, tensor, storages in entries:
        if not storages and tensor.numel() and tensor.device.type == device_type:
            refused[name] = f"{type(tensor).__name__} does not show its memory"
        for storage in storages:
            if storage in names or _owner(storage) in own_tags or not storage.nbytes():
                continue
            if storage.device.type == "cpu" and device_type != "cpu":
                continue
            if _memory.is_imported(storage.data_ptr()):
                continue  # it is another process's to pause, and a copy would end the sharing
            if reason := _obstacle(name, storage):
                refused[name] = reason
            else:
                names[storage] = name

    fixed = [storage for storage in names if not storage.resizable()]
    users = holders.tensors_on(fixed, [entry.tensor for entry in entries]) if fixed else {}
    for storage in fixed:
        if holders.tensor_count(storage) != len(users[storage]):
            refused[names.pop(storage)] = "torch does not own its memory, and is still using it"
    del fixed  # each old storage is freed when it leaves `names`
    if names and not allowed:
        raise AdoptionNeededError
    left = _reallocate_all(names, users, tag) if names else []
    for storage in left:
        if not storage.resizable():
            refused[names[storage]] = "torch does not own its memory, and a copy does not fit"
    _report(refused, tag)
    return [storage for storage in left if storage.resizable()]


def _obstacle(name: str, storage: Storage) -> str | None:
    if storage.device.type not in ("cuda", "cpu"):
        return f"it is on {storage.device}"
    if other := _owner(storage):
        return f"it is offloaded under {other!r}"
    if segment := _memory.segment_at(storage.data_ptr()):
        _memory.require_active(segment.tag, f"adopt {name}")
        if _memory.is_shared(storage):
            return f"it is shared with another process, and stays in the tag {segment.tag!r}"
    if storage.device.type == "cpu" and (storage.is_shared() or _is_pinned(storage)):
        return "it is in shared or pinned memory"
    return None


def _is_pinned(storage: Storage) -> bool:
    """The storage's own method gives a deprecation warning on torch 2.11."""
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).is_pinned()


def _reallocate_all(
    waiting: dict[Storage, str], users: dict[Storage, list[torch.Tensor]], tag: str
) -> list[Storage]:
    """Removes from `waiting` what it has adopted, and returns the rest."""
    devices = {storage.device for storage in waiting if storage.device.type == "cuda"}
    for device in devices:
        torch.cuda.synchronize(device)  # other streams may be writing
    _memory.trim()
    # torch can free a segment only when all of it is unused, so neighbours go one after the other.
    queue = sorted(waiting, key=Storage.data_ptr, reverse=True)
    untrimmed = 0
    while queue:
        storage = queue.pop()
        with contextlib.suppress(torch.OutOfMemoryError):
            _reallocate(storage, users.pop(storage, []), tag)
            del waiting[storage]
        untrimmed += storage.nbytes()
        del storage
        if untrimmed >= _TRIM_BYTES or not queue:
            _memory.trim()
            untrimmed = 0
    for device in devices:
        torch.cuda.synchronize(device)
    return list(waiting)


def _reallocate(storage: Storage, users: list[torch.Tensor], tag: str) -> None:
    if storage.resizable():
        resize_into(tag, storage, storage.nbytes())
        return
    with _region(tag, storage):
        copy = Storage(storage.nbytes(), device=storage.device)
    copy.copy_(storage)
    for tensor in users:
        holders.point_at(tensor, copy)
    _homes[copy] = _Home(tag, copy.data_ptr())


def resize_into(tag: str, storage: Storage, nbytes: int) -> None:
    """torch allocates, copies and frees in one step, even if the size stays the same."""
    with _region(tag, storage):
        storage.resize_(nbytes)
    if _memory.segment_at(storage.data_ptr()):
        _homes[storage] = _Home(tag, storage.data_ptr())
    else:
        warn_once(f"a tensor stays outside the tag {tag!r}, because it has an allocator of its own")


def _region(tag: str, storage: Storage) -> contextlib.AbstractContextManager[None]:
    return _memory.region(tag, "host", _memory.device_number(storage.device))


def _report(refused: dict[str, str], tag: str) -> None:
    if refused:
        lines = [f"{name}: {reason}" for name, reason in refused.items()]
        more = [f"and {len(lines) - _NAMES_SHOWN} more"] * (len(lines) > _NAMES_SHOWN)
        listed = "; ".join(lines[:_NAMES_SHOWN] + more)
        warn_once(f"these tensors are not paused with the tag {tag!r}: {listed}")
