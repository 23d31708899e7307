"""What the driver's management library says of GPU memory. None of this is a CUDA call."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple


class GpuMemory(NamedTuple):
    number: int  # as nvidia-smi counts the GPUs
    free: int
    total: int


@functools.cache
def _nvml() -> Any:
    with contextlib.suppress(Exception):  # no package, no library or no driver
        import pynvml

        pynvml.nvmlInit()
        return pynvml
    return None


def process_bytes() -> int | None:
    """This process's GPU memory. None where NVML does not know it, as in many containers."""
    nvml = _nvml()
    if nvml is None:
        return None
    shares = []
    for index in range(nvml.nvmlDeviceGetCount()):
        with contextlib.suppress(nvml.NVMLError):
            users = nvml.nvmlDeviceGetComputeRunningProcesses(
                nvml.nvmlDeviceGetHandleByIndex(index)
            )
            shares += [u.usedGpuMemory for u in users if u.pid == os.getpid() and u.usedGpuMemory]
    return sum(shares) if shares else None


def gpu_memory(uuid: str) -> GpuMemory:
    """The memory of a GPU or a MIG instance. Raises OSError if NVML does not tell."""
    with _asking(f"read the memory of the GPU {uuid}") as nvml:
        handle, number = _find(uuid)
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    return GpuMemory(number, memory.free, memory.total)


def gpu_uuids() -> list[str]:
    """All GPUs, whatever CUDA_VISIBLE_DEVICES says. Raises OSError if NVML does not tell."""
    with _asking("list the GPUs") as nvml:
        handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        return [bare_uuid(nvml.nvmlDeviceGetUUID(handle)) for handle in handles]


def bare_uuid(uuid: str) -> str:
    """A UUID as torch prints it. NVML and nvidia-smi put "GPU-" or "MIG-" in front."""
    return uuid.removeprefix("GPU-").removeprefix("MIG-")


@contextlib.contextmanager
def _asking(purpose: str) -> Iterator[Any]:
    nvml = _nvml()
    if nvml is None:
        raise OSError("the driver's library libnvidia-ml.so.1 (NVML) cannot be loaded")
    try:
        yield nvml
    except nvml.NVMLError as error:
        raise OSError(f"NVML cannot {purpose}: {error}") from None


@functools.cache
def _find(uuid: str) -> tuple[Any, int]:
    """The handle of a GPU or a MIG instance, and the GPU's number."""
    nvml = _nvml()
    try:
        handle = whole = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except nvml.NVMLError_NotFound:
        handle = nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        whole = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    return handle, nvml.nvmlDeviceGetIndex(whole)
