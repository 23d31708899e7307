"""Stands in for NVML, with GPUs whose memory several test processes share."""

import contextlib
import ctypes
import fcntl
import json
import os
import uuid
from collections import Counter
from pathlib import Path

from tests import fake_cuda
from tms_integrations._native import nvml
from tms_integrations._neighbours import folder as neighbours_folder

FAKE_GPUS = [str(uuid.UUID(int=device + 1)) for device in range(2)]


class Holdings:
    """What each living process holds of each GPU. A killed one holds nothing, as on hardware."""

    def __init__(self, folder):
        self._folder = Path(folder) / "holdings"
        self._folder.mkdir(exist_ok=True)
        self._own = self._folder / uuid.uuid4().hex
        self._lock = os.open(self._own.with_suffix(".lock"), os.O_CREAT | os.O_WRONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def set(self, held):
        self._own.with_suffix(".new").write_text(json.dumps(held))
        self._own.with_suffix(".new").replace(self._own.with_suffix(".json"))

    def totals(self):
        totals = Counter()
        for file in self._folder.glob("*.lock"):
            with file.open() as lock, contextlib.suppress(FileNotFoundError):
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    totals.update(json.loads(file.with_suffix(".json").read_text()))
        return totals

    def close(self):
        os.close(self._lock)


def use_fake_gpus(folder, patch=setattr):
    """Over the fake driver: makes the processes that name one `folder` neighbours on its GPUs.

    A GPU's free memory is this process's `set_capacity`, less its `set_neighbour`, less what each
    process held when it last wrote a notice. In a test's own process, pass `monkeypatch.setattr`.
    """
    holdings, write = Holdings(folder), neighbours_folder.Listing.write
    driver = ctypes.CDLL(f"{fake_cuda.environment()['FAKE_CUDA_FOLDER']}/libcuda.so.1")

    def figures(gpu):
        own, neighbour, capacity = (ctypes.c_size_t() for _ in range(3))
        driver.fake_cuda_memory(
            FAKE_GPUS.index(gpu), *map(ctypes.byref, (own, neighbour, capacity))
        )
        return own.value, neighbour.value, capacity.value

    def tell_holdings():
        holdings.set({gpu: figures(gpu)[0] for gpu in FAKE_GPUS})

    def gpu_memory(gpu):
        if gpu not in FAKE_GPUS:
            raise OSError(f"NVML cannot read the memory of the GPU {gpu}: Not Found")
        tell_holdings()
        _, neighbour, capacity = figures(gpu)
        free = max(0, capacity - neighbour - holdings.totals()[gpu])
        return nvml.GpuMemory(FAKE_GPUS.index(gpu), free, capacity)

    def write_after_holdings(listing, notice):
        tell_holdings()
        write(listing, notice)

    patch(neighbours_folder, "PARENT", Path(folder))
    patch(neighbours_folder.Listing, "write", write_after_holdings)
    patch(nvml, "gpu_memory", gpu_memory)
