"""The core's pause, resume and prepare, and reading the backups that they make."""

import ctypes
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tms_integrations import settings
from tms_integrations._native import abi
from tms_integrations._native.library import array, check, core
from tms_integrations._native.registry import tag_id

# For each tag, the backup kind to use, or None for the one that each of its regions chose.
Plan = Mapping[str, str | None]
Ranges = Sequence[tuple[int, int]]  # each is an address and a number of bytes


class Options(NamedTuple):
    """How one transfer is done. docs/settings.md describes the variable behind each field."""

    folder: Path
    host_limit: int | None
    skip_unchanged: bool
    pack: bool
    pin: bool
    retain: bool
    poison: bool
    background: bool = False  # has no variable: whether to leave the GPU's cores to other work

    @classmethod
    def from_settings(cls) -> "Options":
        switches = (settings.SKIP_UNCHANGED, settings.PACK, settings.PIN, settings.RETAIN)
        values = (switch.get() for switch in (*switches, settings.POISON))
        return cls(settings.backup_folder(), settings.HOST_LIMIT.get(), *values)


def _options(options: Options | None) -> abi.Options:
    folder, limit, *switches = options or Options.from_settings()
    limit = 2**64 - 1 if limit is None else min(limit, 2**64 - 1)
    return abi.Options(os.fsencode(folder), limit, *switches)


def _requests(plan: Plan) -> tuple[Any, int]:
    kinds = (-1 if kind is None else abi.BACKUP_KINDS.index(kind) for kind in plan.values())
    return array(abi.Request, list(zip(map(tag_id, plan), kinds, strict=True)))


def pause(plan: Plan, discard: Ranges, options: Options | None, meter: abi.Meter | None) -> None:
    ranges = array(abi.Range, [tuple(piece) for piece in discard])
    check(core().tmsi_pause(*_requests(plan), *ranges, _options(options), meter))


def resume(tags: Sequence[str], options: Options | None, meter: abi.Meter | None) -> None:
    ids = array(ctypes.c_int32, [tag_id(tag) for tag in tags])
    check(core().tmsi_resume(*ids, _options(options), meter))


def prepare(plan: Plan, discard: Ranges, options: Options | None) -> None:
    ranges = array(abi.Range, [tuple(piece) for piece in discard])
    check(core().tmsi_prepare(*_requests(plan), *ranges, _options(options)))


def warm(device: int) -> None:
    """Load the core's kernels, so that no pause has to."""
    check(core().tmsi_warm(device))


def read_backup(address: int, nbytes: int, destination: int) -> bool:
    """Copy from the backup to host memory. Returns False if those contents have no backup."""
    return check(core().tmsi_backup_read(address, nbytes, destination), allow=abi.NO_BACKUP)


def upload_backup(tag: str, chunks: Sequence[int], destination: int, staging: int) -> bool:
    """Copy chunks from the backup to GPU memory. Returns False if any of them has no backup."""
    listed = array(ctypes.c_uint64, chunks)
    status = core().tmsi_backup_upload(tag_id(tag), *listed, destination, staging)
    return check(status, allow=abi.NO_BACKUP)


def view_backup(address: int, nbytes: int) -> Any:
    """A buffer that keeps the backup's pages mapped, or None if there can be no view."""
    view, lease = ctypes.c_void_p(), ctypes.c_void_p()
    status = core().tmsi_backup_view(address, nbytes, ctypes.byref(view), ctypes.byref(lease))
    if not (check(status, allow=abi.NO_BACKUP) and view.value):
        return None
    buffer = (ctypes.c_char * nbytes).from_address(view.value)
    weakref.finalize(buffer, core().tmsi_backup_end_lease, lease).atexit = False
    return buffer
