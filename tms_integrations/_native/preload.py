"""The preloaded hook, which hands raw cudaMalloc calls to the core."""

import contextlib
import ctypes
import functools
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from tms_integrations import settings
from tms_integrations._native import paths, registry
from tms_integrations._native.library import process_function

_UNSET = -1
# Trainers read the hook's thread state even where no hook is loaded. This then holds it.
_without_hook = threading.local()


def entries(ld_preload: str | None) -> list[str]:
    return re.findall(r"[^\s:]+", ld_preload or "")


def has_upstream_name(entry: str) -> bool:
    """Whether a file is named as torch_memory_saver's hook is. 0.0.6 to 0.0.8 use the second."""
    names = ("torch_memory_saver_hook_mode_preload", "torch_memory_saver_cpp")
    return os.path.basename(entry).startswith(names)


@contextlib.contextmanager
def change_env(key: str, value: str) -> Iterator[None]:
    """Set an environment variable for the length of a block."""
    before = os.environ.get(key)
    os.environ[key] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(key, None)
        else:
            os.environ[key] = before


def with_hook(ld_preload: str | None, path: Path = paths.HOOK) -> str:
    """A value of LD_PRELOAD that holds the hook, and all that it held before."""
    hook = str(path)
    if re.search(r"[\s:]", hook):
        raise ValueError(
            f"LD_PRELOAD cannot hold {hook!r}, because the loader splits it at spaces and colons. "
            "Install the package under a path that has neither"
        )
    if hook in entries(ld_preload):
        return ld_preload or hook
    return f"{hook}:{ld_preload}" if ld_preload else hook


@contextlib.contextmanager
def configure_subprocess() -> Iterator[None]:
    """Preload the hook into the processes that are started inside the block.

    With the hook, their regions hold raw `cudaMalloc` calls as well as torch's tensors.

    Returns:
        A context manager that sets LD_PRELOAD, and restores it exactly afterwards.

    Raises:
        ValueError: The package's path holds a space or a colon, which LD_PRELOAD cannot express.
    """
    with change_env("LD_PRELOAD", with_hook(os.environ.get("LD_PRELOAD"))):
        yield


def loaded() -> bool:
    return process_function("tmsi_hook_managed") is not None


@functools.cache
def upstream_loaded() -> bool:
    """Whether torch_memory_saver's own hook is preloaded. Only then are its symbols global."""
    if not loaded():
        return process_function("tms_pause") is not None
    # Our hook has the same symbols and may have the same name, so ask each such file.
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    files = filter(os.path.exists, {line.split(maxsplit=5)[-1] for line in lines})
    hooks = (ctypes.CDLL(file) for file in files if has_upstream_name(file))
    return not all(hasattr(hook, "tmsi_hook_managed") for hook in hooks)


def whole_process() -> bool:
    """Never raises. A value that cannot be read means off, as it does for the hook itself."""
    try:
        return loaded() and settings.INIT_ENABLE.get()
    except ValueError:
        return False


def _swap(what: str, value: int) -> int:
    swap = process_function(f"tmsi_hook_swap_{what}")
    if swap is not None:
        return int(swap(value))
    before = getattr(_without_hook, what, _UNSET)
    setattr(_without_hook, what, value)
    return before


def managed() -> bool:
    """Whether this thread's raw allocations go to the core."""
    if loaded():
        return bool(process_function("tmsi_hook_managed")())
    return bool(getattr(_without_hook, "managed", _UNSET) == 1)


def set_managed(value: bool) -> None:
    _swap("managed", bool(value))


def set_zone(zone: int) -> None:
    _swap("zone", zone)


def current() -> tuple[str, str]:
    """The tag and the backup that this thread's raw allocations get while they are managed."""
    zone = _swap("zone", _UNSET)
    _swap("zone", zone)
    if zone != _UNSET:
        tag, backup = registry.zone_parts(zone)
        return tag, "none" if backup == "graph" else backup
    if settings.INIT_DISK_BACKUP.get():
        return "default", "disk"
    return "default", "host" if settings.INIT_CPU_BACKUP.get() else "none"


@contextlib.contextmanager
def routed(zone: int | None) -> Iterator[None]:
    """Send this thread's raw allocations to a zone, or with None to CUDA's own cudaMalloc."""
    managed_before = _swap("managed", zone is not None)
    zone_before = None if zone is None else _swap("zone", zone)
    try:
        yield
    finally:
        _swap("managed", managed_before)
        if zone_before is not None:
            _swap("zone", zone_before)
