"""A fake CUDA driver and runtime, under which torch's CUDA build runs without a GPU.

Memory is really mapped and unmapped, copies and fills work (also in graphs and between processes),
and the core's kernels run through their CPU reference. torch's own kernels do nothing: make data
on the CPU, move it with `.to()` or `copy_()`, and compare it after `.cpu()`.
"""

import contextlib
import ctypes
import functools
import itertools
import os

from tests.fake_cuda import build

OUT_OF_MEMORY = 2
UNKNOWN_ERROR = 999
_FOLDER = "FAKE_CUDA_FOLDER"


def active():
    """Is this process running over the fake?"""
    return bool(os.environ.get(_FOLDER))


def environment():
    """The variables that put a new process over the fake. Builds it if need be."""
    folder = os.environ.get(_FOLDER) or build.libraries()
    return {
        _FOLDER: str(folder),
        "LD_AUDIT": f"{folder}/redirect.so",
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # or torch asks NVML, which is not faked
    }


@functools.cache
def driver():
    """The controls of the fake that this process runs over."""
    return FakeDriver(ctypes.CDLL(f"{os.environ[_FOLDER]}/libcuda.so.1"))


class FakeDriver:
    """Only the core's driver calls are counted and made to fail, never torch's."""

    def __init__(self, library):
        self._library = library
        library.fake_cuda_counter.restype = ctypes.c_longlong
        library.fake_cuda_used.restype = ctypes.c_size_t
        library.fake_cuda_logged_call.restype = ctypes.c_char_p

    def counter(self, name):
        """Calls of a function by its name, or one of the machine's own counters.

        Totals: calls, injected, faults, bytes_to_host, bytes_to_device. Levels: started, contexts,
        handles, mappings, reservations, streams, events, pinned_bytes.
        """
        return self._library.fake_cuda_counter(name.encode())

    def used(self, device=0):
        """Bytes of the device's memory that this process made, and that any process still has."""
        return self._library.fake_cuda_used(device)

    def resources(self):
        """Everything that could leak, for comparing before and after."""
        names = ["handles", "mappings", "reservations", "streams", "events", "pinned_bytes"]
        return {"used": (self.used(0), self.used(1))} | {name: self.counter(name) for name in names}

    def devices_with_access(self, address):
        """Empty if the address is not mapped."""
        bits = self._library.fake_cuda_access(ctypes.c_uint64(address))
        return {device for device in range(2) if bits >> device & 1}

    def set_capacity(self, nbytes, device=0):
        self._library.fake_cuda_set_capacity(device, ctypes.c_size_t(nbytes))

    def set_neighbour(self, nbytes, device=0):
        """Has another process hold this much of the device."""
        self._library.fake_cuda_set_neighbour(device, ctypes.c_size_t(nbytes))

    def refuse_exports(self, claims_them):
        """Makes this a platform that cannot export memory. Call it before the first region."""
        self._library.fake_cuda_refuse_exports(claims_them)

    @contextlib.contextmanager
    def failing(self, function="", *, nth=1, times=1, error=UNKNOWN_ERROR):
        """Fails the nth call of `function` (of any function, by default) inside the block."""
        count = ctypes.c_longlong
        self._library.fake_cuda_fail(function.encode(), count(nth), count(times), error)
        try:
            yield
        finally:
            self._library.fake_cuda_fail(b"", count(0), count(0), 0)

    @contextlib.contextmanager
    def recording(self):
        """Yields a list that holds, after the block, the name of each call made inside it."""
        calls = []
        self._library.fake_cuda_log_calls(1)
        try:
            yield calls
        finally:
            self._library.fake_cuda_log_calls(0)
            read = self._library.fake_cuda_logged_call
            names = (read(ctypes.c_size_t(index)) for index in itertools.count())
            calls += [name.decode() for name in itertools.takewhile(bool, names)]
