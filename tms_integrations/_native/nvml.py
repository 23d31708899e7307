"""What the driver's management library says of GPU memory. None of this is a CUDA call.

NVML's calls wait like CUDA's while a process has released its context, so a helper process makes
them meanwhile. That helper runs this file as a script, which is why it imports nothing of ours.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

_RUN_FILE = """
import runpy, sys
sys.path = sys.argv[2:]
runpy.run_path(sys.argv[1], run_name="__main__")
"""


class GpuMemory(NamedTuple):
    number: int  # as nvidia-smi counts the GPUs
    free: int
    total: int


class _Helper:
    """A process that reads UUIDs, one on each line, and answers each in JSON, until input ends."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._start()

    def gpu_memory(self, uuid: str) -> GpuMemory:
        with self._lock:
            if self._process.poll() is not None:  # Without a helper, the engine could never wake.
                self.close()
                self._start()
            print(uuid, file=self._process.stdin, flush=True)
            line = self._process.stdout.readline()
        answer = json.loads(line) if line else "the process that asks NVML has ended"
        if isinstance(answer, str):
            raise OSError(answer)
        return GpuMemory(*answer)

    def close(self) -> None:
        with self._lock, contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()

    def _start(self) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", _RUN_FILE, __file__, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C is for the engine.
        )


_helpers: list[_Helper] = []


def start_helper() -> None:
    """Until `stop_helper`, `gpu_memory` asks the helper, and `process_bytes` gives None."""
    _helpers.append(_Helper())


def stop_helper() -> None:
    _helpers.pop().close()


@functools.cache
def _nvml() -> Any:
    with contextlib.suppress(Exception):  # no package, no library or no driver
        import pynvml

        pynvml.nvmlInit()
        return pynvml
    return None


def process_bytes() -> int | None:
    """This process's GPU memory. None where NVML does not know it, as in many containers."""
    nvml = None if _helpers else _nvml()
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
    if _helpers:
        return _helpers[-1].gpu_memory(uuid)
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


def _serve() -> None:
    _nvml()  # now, so that no wake waits for it
    for line in sys.stdin:
        try:
            answer: object = gpu_memory(line.strip())
        except OSError as error:
            answer = str(error)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
