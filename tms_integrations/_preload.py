"""The preloaded hook, which hands raw cudaMalloc calls to the core."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from tms_integrations import _locate, _native, settings

_UNSET = -1
_without_hook = threading.local()  # stands in for the hook's thread state, which trainers read


def hook_path() -> Path:
    return _locate.HOOK


def with_hook(ld_preload: str | None, path: Path | None = None) -> str:
    """A value of LD_PRELOAD that holds the hook, and all that it held before."""
    hook = str(path or hook_path())
    if re.search(r"[\s:]", hook):
        raise ValueError(
            f"LD_PRELOAD cannot hold {hook!r}, because the loader splits it at spaces and colons. "
            "Install the package under a path that has neither"
        )
    if hook in re.split(r"[\s:]+", ld_preload or ""):
        return ld_preload or hook
    return f"{hook}:{ld_preload}" if ld_preload else hook


@contextlib.contextmanager
def configure_subprocess() -> Iterator[None]:
    """Processes started inside get the hook. LD_PRELOAD is restored exactly afterwards."""
    before = os.environ.get("LD_PRELOAD")
    os.environ["LD_PRELOAD"] = with_hook(before)
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("LD_PRELOAD", None)
        else:
            os.environ["LD_PRELOAD"] = before


def loaded() -> bool:
    return _native.process_function("tmsi_hook_managed") is not None


def upstream_loaded() -> bool:
    """Whether torch_memory_saver's own hook is preloaded. Its other library is not global."""
    return _native.process_function("tms_set_interesting_region") is not None


def whole_process() -> bool:
    return loaded() and settings.INIT_ENABLE.get()


def _swap(what: str, value: int) -> int:
    swap = _native.process_function(f"tmsi_hook_swap_{what}")
    if swap is not None:
        return int(swap(value))
    before = getattr(_without_hook, what, _UNSET)
    setattr(_without_hook, what, value)
    return before


def managed() -> bool:
    """Whether this thread's raw allocations go to the core."""
    if loaded():
        return bool(_native.process_function("tmsi_hook_managed")())
    return bool(getattr(_without_hook, "managed", _UNSET) == 1)


def set_managed(value: bool) -> None:
    _swap("managed", bool(value))


def current() -> tuple[str, str]:
    """The tag and the backup that this thread's raw allocations get while they are managed."""
    zone = _swap("zone", _UNSET)
    _swap("zone", zone)
    if zone != _UNSET:
        tag, keep = _native.zone_parts(zone)
        return tag, "none" if keep == "graph" else keep
    if settings.INIT_DISK_BACKUP.get():
        return "default", "disk"
    return "default", "host" if settings.INIT_CPU_BACKUP.get() else "none"


@contextlib.contextmanager
def routed(zone: int | None) -> Iterator[None]:
    """Send this thread's raw allocations to a zone, or with None past the core."""
    managed_before = _swap("managed", zone is not None)
    zone_before = None if zone is None else _swap("zone", zone)
    try:
        yield
    finally:
        _swap("managed", managed_before)
        if zone_before is not None:
            _swap("zone", zone_before)
