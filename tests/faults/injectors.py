"""Ways to make one call fail. Each is a context manager that takes n, fails the nth call of its
kind, and yields a function that says afterwards whether there was an nth call."""

import contextlib
import ctypes
import errno
import functools
from pathlib import Path

import pytest

from tests import fake_cuda, system_calls
from tests.fake_cuda import build

SYSTEM_ERRORS = {
    "mmap": errno.ENOMEM,
    "mprotect": errno.ENOMEM,
    "open": errno.EMFILE,
    "fallocate": errno.ENOSPC,
    "pwrite": errno.EIO,
    "pread": errno.EIO,
}


@contextlib.contextmanager
def driver_call(function, error, nth):
    driver = fake_cuda.driver()
    before = driver.counter("injected")
    with driver.failing(function, nth=nth, error=error):
        yield lambda: driver.counter("injected") > before


@contextlib.contextmanager
def system_call(function, nth):
    with system_calls.failing(function, SYSTEM_ERRORS[function], nth) as failures:
        yield lambda: bool(failures)


@functools.cache
def _failing_new():
    source = Path(__file__).with_name("failing_new.cpp")

    def make(folder):
        build.run(build.CXX, "-shared", "-fPIC", source, "-o", folder / "new.so")

    return ctypes.CDLL(str(build.cached("failing-new", [source], make) / "new.so"))


@contextlib.contextmanager
def heap_allocation(nth):
    if "_Znwm" not in system_calls.imports():
        pytest.skip("the manylinux wheel's core has its own operator new, which cannot be replaced")
    library, left = _failing_new(), []
    with system_calls.redirected("_Znwm", library.failing_new):
        library.fail_in(ctypes.c_long(nth))
        try:
            yield lambda: left[0] <= 0
        finally:
            left.append(library.fail_in(ctypes.c_long(0)))
