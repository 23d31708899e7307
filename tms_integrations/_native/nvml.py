"""What the driver's management library says of this process."""

import contextlib
import functools
import os
from typing import Any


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
