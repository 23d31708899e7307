"""Puts Python functions between the native core and the C library, for the core alone.

It rewrites the core's own table of imports, so that neither Python nor torch sees any fault.
"""

import contextlib
import ctypes
import functools
import itertools
import mmap
import re
import threading
from ctypes import c_char_p, c_int, c_long, c_void_p
from pathlib import Path

from tests.fake_cuda import build

_LIBC = ctypes.CDLL(None, use_errno=True)
_SIGNATURES = {
    "open": (c_int, c_char_p, c_int, c_int),
    "fopen": (c_void_p, c_char_p, c_char_p),
    "fcntl": (c_int, c_int, c_int, c_long),
    "fstatfs": (c_int, c_int, c_void_p),
    "fallocate": (c_int, c_int, c_int, c_long, c_long),
    "fdatasync": (c_int, c_int),
    "pread": (c_long, c_int, c_void_p, c_long, c_long),
    "pwrite": (c_long, c_int, c_void_p, c_long, c_long),
    "mmap": (c_long, c_void_p, c_long, c_int, c_int, c_int, c_long),
    "mprotect": (c_int, c_void_p, c_long, c_int),
}


@functools.cache
def imports():
    """Where the loaded core keeps the address of each function that it imports."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    first = next(line for line in lines if "libtmsi_core.so" in line).split(maxsplit=5)
    base = int(first[0].split("-")[0], 16)
    listing = build.run("readelf", "-rW", first[5])
    rows = re.findall(r"^(\w+) +\w+ +\w+_(?:JUMP_SLOT|GLOB_DAT) +\w+ +(\w+)", listing, re.MULTILINE)
    return {name.removesuffix("64"): base + int(offset, 16) for offset, name in rows}


@contextlib.contextmanager
def redirected(symbol, function):
    """Has the core, which must be loaded, call a C function in place of one of its imports."""
    address = imports()[symbol]
    page = c_void_p(address - address % mmap.PAGESIZE)
    assert _LIBC.mprotect(page, 1, mmap.PROT_READ | mmap.PROT_WRITE) == 0
    slot = c_void_p.from_address(address)
    original, slot.value = slot.value, ctypes.cast(function, c_void_p).value
    try:
        yield
    finally:
        slot.value = original


@contextlib.contextmanager
def intercepted(name, handler):
    """Calls `handler(real_function, *arguments)` in place of the C function."""
    signature = ctypes.CFUNCTYPE(*_SIGNATURES[name], use_errno=True)
    callback = signature(functools.partial(handler, signature((name, _LIBC))))
    with redirected(name, callback):
        yield


def refuse(number):
    """What a handler returns to fail with this errno."""
    ctypes.set_errno(number)
    return -1


@contextlib.contextmanager
def failing(name, number, nth=None):
    """Fails the nth call, or every call. Yields a list that gets an entry for each failure."""
    calls, lock, failures = itertools.count(1), threading.Lock(), []

    def handler(real, *arguments):
        with lock:
            doomed = nth in (None, next(calls))
        if not doomed:
            return real(*arguments)
        failures.append(arguments)
        return refuse(number)

    with intercepted(name, handler):
        yield failures


@contextlib.contextmanager
def system_files(folder, files):
    """Shows the core these contents in place of /proc's and /sys's, and no other such file."""
    for path, text in files.items():
        stand_in = Path(f"{folder}{path}")
        stand_in.parent.mkdir(parents=True, exist_ok=True)
        stand_in.write_text(text)
    with intercepted("fopen", lambda real, path, mode: real(bytes(folder) + path, mode)):
        yield
