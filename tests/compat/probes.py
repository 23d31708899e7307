"""What test programs measure memory with. Nothing here asks a memory saver."""

import ctypes
import functools
import os
from contextlib import contextmanager

import numpy as np
import psutil
import torch

from tests import fake_cuda

MIB = 2**20


def same(on_gpu, expected):
    return np.array_equal(*(one.cpu().view(torch.uint8).numpy() for one in (on_gpu, expected)))


def gpu_bytes():
    """What this process holds. Where the driver does not tell processes apart, the whole GPU's."""
    torch.cuda.synchronize()
    if fake_cuda.active():
        return fake_cuda.driver().used()
    import pynvml

    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties().uuid}")
    for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu):
        if process.pid == os.getpid() and process.usedGpuMemory:
            return process.usedGpuMemory
    return pynvml.nvmlDeviceGetMemoryInfo(gpu).used


def host_bytes():
    memory = psutil.Process().memory_info()
    # The fake's device memory is shared memory of this process.
    return memory.rss - memory.shared if fake_cuda.active() else memory.rss


@contextmanager
def frees(mib, *, slack=24):
    """The block gives back this much GPU memory, or takes it if negative."""
    before = gpu_bytes()
    yield
    freed = (before - gpu_bytes()) / MIB
    assert abs(freed - mib) <= slack, f"{freed} MiB were freed, not {mib}"


@functools.cache
def _runtime():
    return ctypes.CDLL(f"libcudart.so.{torch.version.cuda.split('.')[0]}")


def _as_linked(name):
    """The function that a library linked to CUDA would get: a preloaded one comes first."""
    return getattr(ctypes.CDLL(None), name, None) or getattr(_runtime(), name)


class RawBuffer:
    """GPU memory from cudaMalloc itself, as DeepEP or any other library gets it."""

    def __init__(self, nbytes):
        self.nbytes, self.pointer = nbytes, ctypes.c_void_p()
        status = _as_linked("cudaMalloc")(ctypes.byref(self.pointer), ctypes.c_size_t(nbytes))
        if status:
            raise MemoryError(f"cudaMalloc returned {status}")

    def write(self, data):
        self._copy(self.pointer, ctypes.c_void_p(data.data_ptr()), 1)
        return self

    def read(self):
        data = torch.empty(self.nbytes, dtype=torch.uint8)
        self._copy(ctypes.c_void_p(data.data_ptr()), self.pointer, 2)
        return data

    def free(self):
        assert _as_linked("cudaFree")(self.pointer) == 0

    def _copy(self, target, source, kind):
        assert _runtime().cudaMemcpy(target, source, ctypes.c_size_t(self.nbytes), kind) == 0
