"""Releases and restores this process's CUDA context, through the driver's checkpoint calls.

The driver moves what is left on the GPU to host memory, and brings it back at the same addresses.
In between, every CUDA call of the process waits, and so does every call of NVML.
"""

import atexit
import ctypes
import functools
import os
import sys

from tms_integrations._base.errors import MemorySaverError
from tms_integrations._native import nvml

_LOCK_MILLISECONDS = 10_000  # The lock waits for CUDA calls that other threads are making.
_STEPS = ("Lock", "Checkpoint", "Restore", "Unlock")


class _Arguments(ctypes.Structure):
    """All four calls take 64 bytes. They are zero, but for the lock's timeout."""

    _fields_ = (("timeout_ms", ctypes.c_uint32), ("reserved", ctypes.c_uint64 * 7))


class _State:
    released = False
    failure: str | None = None  # of a checkpoint, after which the driver promises nothing


_state = _State()


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(step: str, timeout_ms: int = 0) -> str | None:
    """Returns None, or what went wrong."""
    name = f"cuCheckpointProcess{step}"
    status = getattr(_driver(), name)(os.getpid(), ctypes.byref(_Arguments(timeout_ms)))
    if not status:
        return None
    text = ctypes.c_char_p()
    _driver().cuGetErrorName(status, ctypes.byref(text))
    return f"{name} failed with {text.value.decode() if text.value else status}"


def obstacle() -> str | None:
    """Why the driver cannot release a context, or None if it has the calls. Starts no CUDA."""
    try:
        driver = _driver()
    except OSError as error:
        return f"the driver cannot be loaded: {error}"
    if not all(hasattr(driver, f"cuCheckpointProcess{step}") for step in _STEPS):
        return "the driver has no checkpoint calls, which came with release 570"
    return _state.failure


def is_released() -> bool:
    return _state.released


def release() -> None:
    """Raises MemorySaverError, and keeps the context, if it cannot be released."""
    if failure := obstacle():
        raise MemorySaverError(failure)
    nvml.start_helper()
    if failure := _call("Lock", _LOCK_MILLISECONDS) or _checkpoint():
        nvml.stop_helper()
        raise MemorySaverError(failure)
    _state.released = True
    atexit.register(_exit_without_cuda)


def _checkpoint() -> str | None:
    if failure := _call("Checkpoint"):
        _state.failure = failure
        _call("Unlock")
    return failure


def restore() -> None:
    """Raises MemorySaverError if the context is lost. The driver allows no second attempt."""
    if failure := _call("Restore") or _call("Unlock"):
        raise MemorySaverError(failure)
    _state.released = False
    nvml.stop_helper()
    atexit.unregister(_exit_without_cuda)


def _exit_without_cuda() -> None:
    """The destructors that run at an ordinary exit make CUDA calls, and would never return."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1 if hasattr(sys, "last_value") else 0)  # An uncaught exception sets that name.
