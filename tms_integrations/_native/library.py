"""Loads the core at first use, and turns its statuses into exceptions."""

import contextlib
import ctypes
import functools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tms_integrations import settings
from tms_integrations._base.log import logger
from tms_integrations._native import abi, paths


def load(path: Path, signatures: dict[str, tuple[Any, ...]]) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        from tms_integrations.errors import MemorySaverError  # late, because it imports torch

        raise MemorySaverError(
            f"the native core did not load: {error}. Install the package with pip, and do not "
            "import it from a checkout that has not been built"
        ) from None
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, f"tmsi_{name}")
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def core() -> ctypes.CDLL:
    library = load(paths.CORE, abi.SIGNATURES)
    *dependencies, nvrtc = paths.nvrtc() or [""]
    for dependency in dependencies:
        with contextlib.suppress(OSError):  # NVRTC's own error will say what is wrong
            ctypes.CDLL(dependency)
    library.tmsi_set_nvrtc(os.fsencode(nvrtc))
    library.tmsi_set_exports(settings.SHARING.get())
    return library


def last_error() -> str:
    return os.fsdecode(core().tmsi_last_error())


def check(status: int, *, allow: int = 0) -> bool:
    """Log the core's messages, and raise if a call failed. Returns False for the status `allow`."""
    message = last_error() if status else ""
    is_warning = ctypes.c_int32()
    while note := core().tmsi_next_note(ctypes.byref(is_warning)):
        logger.log(logging.WARNING if is_warning else logging.DEBUG, "%s", os.fsdecode(note))
    if status in (0, allow):
        return not status
    from tms_integrations import errors

    kinds: dict[int, type[Exception]] = {
        abi.INVALID: ValueError,
        abi.NOT_OURS: ValueError,
        abi.OUT_OF_MEMORY: errors.OutOfMemoryError,
        abi.BACKUP_FAILED: errors.BackupError,
    }
    raise kinds.get(status, errors.MemorySaverError)(message)


def array(kind: Any, items: Sequence[Any]) -> tuple[Any, int]:
    """The pointer and the count that a C function takes for a list."""
    return (kind * len(items))(*items), len(items)


@functools.cache
def process_function(name: str) -> Any:
    """A function of ints that the program or a preloaded library exports, or None."""
    return getattr(ctypes.CDLL(None), name, None)


def raise_in_thread(thread: int, kind: type[BaseException]) -> None:
    """Have a thread raise an exception of this class at its next step in Python."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))


def trim_heap() -> None:
    """Have libc give freed memory back to the system."""
    if trim := process_function("malloc_trim"):
        trim(ctypes.c_size_t(0))
