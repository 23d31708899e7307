"""Checks of the places where backups are kept: host memory and the backup folder."""

import os
import re
import resource
from pathlib import Path

from tms_integrations import settings
from tms_integrations._native import probes
from tms_integrations.cli._checks.verdict import Verdict, error, gib, ok, warning

_SYS = Path("/sys")
# Backups are as large as weights. Below this, not even an 8B model's would fit.
_ROOM_FOR_A_MODEL = 16 << 30


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def huge_pages() -> Verdict:
    switch = _SYS / "kernel/mm/transparent_hugepage/enabled"
    chosen = re.search(r"\[(\w+)\]", _read(switch))
    if chosen is None:
        return warning(
            "this kernel shows no transparent huge pages, so a first pause may be slower",
            "Call prepare() ahead of the first pause, or set TMS_PREPARE=1 for an engine.",
        )
    if chosen[1] == "never":
        return warning(
            "transparent huge pages are off, so a first pause is slower",
            f"As root: echo madvise > {switch}",
        )
    return ok(f"transparent huge pages: {chosen[1]}")


def locked_memory() -> Verdict:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return ok("no limit")
    if limit < _ROOM_FOR_A_MODEL and any(_SYS.glob("class/infiniband/*")):
        return warning(
            f"limited to {limit >> 10} KiB, too little to register memory for RDMA",
            "Run `ulimit -l unlimited`, or start the container with --ulimit memlock=-1.",
        )
    return ok(f"limited to {limit >> 10} KiB, which CUDA's pinned memory does not count against")


def memory() -> Verdict:
    limits = probes.host_limits()
    available = min(limits.values())
    each = "; ".join(f"{gib(left)} {place}" for place, left in limits.items())
    detail = f"{gib(available)} available for this machine's backups ({each})"
    budget, variable = settings.HOST_LIMIT.get(), settings.HOST_LIMIT.variable
    if budget is not None and budget > available:
        return warning(
            f"{detail}; {variable} allows {gib(budget)}, which is more",
            f"Lower {variable}, so that what does not fit goes to disk.",
        )
    if budget is None and available < _ROOM_FOR_A_MODEL:
        return warning(
            f"{detail}; a larger backup will be refused",
            f"Set {variable}, so that what does not fit goes to disk, or add memory.",
        )
    return ok(detail)


def bookings() -> Verdict:
    from tms_integrations.errors import BackupError

    try:
        booked = probes.booked_bytes()
    except BackupError as fault:
        return warning(str(fault), "Mount a tmpfs there that all ranks on this machine share.")
    return ok(f"processes that share /dev/shm budget together; {gib(booked)} is booked now")


def backup_folder() -> Verdict:
    from tms_integrations.errors import BackupError

    remedy = f"Set {settings.DISK_DIR.variable} to a writable folder on a local disk with room."
    try:
        folder = settings.backup_folder()
        found = probes.probe_folder(folder)
    except (BackupError, OSError) as fault:
        return error(str(fault), remedy)
    detail = f"{os.fspath(folder)!r} has {gib(found.free_bytes)} free"
    if found.in_memory:
        return warning(f"{detail}, but is held in RAM, so a disk backup frees none", remedy)
    if not found.direct_io:
        return warning(f"{detail}, but no direct I/O, so backups crowd the page cache", remedy)
    if found.free_bytes < _ROOM_FOR_A_MODEL:
        return warning(f"{detail}; a larger disk backup will be refused", remedy)
    return ok(f"{detail}, with direct I/O")
