"""The shim around torch's CUDA allocator (core_native/include/tmsi_shim.h)."""

import atexit
import ctypes
import functools
import os
from collections.abc import Callable

from tms_integrations._native import abi, paths
from tms_integrations._native.library import core, load

_listeners: list[object] = []  # never freed, because another thread may be about to call one


@functools.cache
def _shim() -> ctypes.CDLL:
    # The shim takes the C++ runtime that torch uses from the process's global symbols.
    ctypes.CDLL("libstdc++.so.6", os.RTLD_GLOBAL)
    return load(paths.SHIM, abi.SHIM_SIGNATURES)


def install(listener: Callable[[int, int, int | None], None], all_threads: bool) -> bool:
    """Have `listener(event, size, subject)` called on allocating threads. False if that fails."""
    _listeners.append(abi.Listener(listener))
    _shim().tmsi_shim_listen(_listeners[-1], all_threads)
    atexit.register(_shim().tmsi_shim_listen, None, False)
    return bool(_shim().tmsi_shim_install(core().tmsi_redirect))


def calls() -> int:
    """How many allocations of this thread have passed through the shim."""
    return int(_shim().tmsi_shim_calls())


def retry(allocation: int) -> bool:
    """Try again the allocation that the listener is being told of. Returns whether it succeeded."""
    return bool(_shim().tmsi_shim_retry(allocation))


def hold() -> bool:
    """Make each watched thread report before it next allocates. False if one is stuck in torch."""
    return bool(_shim().tmsi_shim_hold())


def up_to_date(has_pools: bool) -> None:
    """Let this thread allocate again. It stays watched for as long as it has pools."""
    _shim().tmsi_shim_up_to_date(has_pools)
