"""Allocate the real storages for `Held.move()`, and fill them from disk or RAM."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from tms_integrations import _memory
from tms_integrations._deferred.storages import Shared
from tms_integrations._memory import Progress
from tms_integrations._native.archive import Archive
from tms_integrations.errors import OutOfMemoryError

Region = Callable[..., AbstractContextManager[object]]


def load(
    shared: list[Shared],
    targets: list[torch.device],
    tag: str,
    region: Region,
    progress: Progress | None,
) -> list[torch.UntypedStorage]:
    """Return a filled storage for each of `shared`, or raise and leave no memory allocated."""
    storages: dict[int, torch.UntypedStorage] = {}
    try:
        for target in dict.fromkeys(targets):
            sizes = {i: s.storage.nbytes() for i, s in enumerate(shared) if targets[i] == target}
            with region(device=target):
                _allocate(storages, sizes, target, tag)
            if target.type == "cuda":
                torch.cuda.synchronize(target)  # a reused block may still have work queued on it
        _fill(shared, storages, progress)
    except BaseException:
        if storages:
            storages.clear()  # the traceback would keep them alive
            _memory.trim()
        raise
    return [storages[i] for i in range(len(shared))]


def _allocate(
    storages: dict[int, torch.UntypedStorage], sizes: dict[int, int], device: torch.device, tag: str
) -> None:
    try:
        for i, size in sizes.items():
            storages[i] = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(
            f"cannot move {sum(sizes.values())} bytes into tag {tag!r}: {device} has no room. "
            "Nothing has changed: free some memory there, and call move() again."
        ) from error


def _fill(
    shared: list[Shared], storages: dict[int, torch.UntypedStorage], progress: Progress | None
) -> None:
    total = sum(each.storage.nbytes() for each in shared)
    done = 0
    reads: dict[tuple[Archive, torch.device], list[int]] = {}  # address 0 skips a piece
    read_bytes: dict[tuple[Archive, torch.device], int] = {}
    for i, each in enumerate(shared):
        slot = each.place.slot
        if slot is None:
            storages[i].copy_(each.storage)
            done += each.storage.nbytes()
            if progress is not None:
                progress(done, total)
            continue
        key = (slot.archive, storages[i].device)
        if key not in reads:
            reads[key], read_bytes[key] = [0] * slot.archive.pieces, 0
        reads[key][slot.index] = storages[i].data_ptr()
        read_bytes[key] += each.storage.nbytes()

    for (archive, device), addresses in reads.items():
        index = device.index if device.type == "cuda" else -1
        read = functools.partial(archive.read, addresses, index)
        _memory.run_with_progress("move", read, progress and _part_of(progress, done, total))
        done += read_bytes[archive, device]


def _part_of(progress: Progress, before: int, total: int) -> Progress:
    return lambda done, _: progress(before + done, total)
