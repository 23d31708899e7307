"""Clocks and memory gauges, the same for every contender."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch

# Samples by figure. The name's last word is the unit: "seconds" or "bytes".
Figures = dict[str, list[float]]

# A step is not repeated once it has taken this long: noise is small beside it.
SLOW_SECONDS = 3.0


def timed(step: Callable[[], object]) -> float:
    """Wall-clock seconds, from an idle GPU to an idle GPU.

    torch's cache is emptied first, so that nobody is charged for the benchmark's own scratch.
    """
    _wait_for_gpu()
    torch.cuda.empty_cache()
    start = time.perf_counter()
    step()
    _wait_for_gpu()
    return time.perf_counter() - start


def repeats(count: int) -> Iterator[int]:
    """Counts up to ``count``, but stops early when the loop's body is slow."""
    start = time.perf_counter()
    for index in range(count):
        yield index
        if time.perf_counter() - start > SLOW_SECONDS:
            return


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def free_gpu_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0] if torch.cuda.is_initialized() else 0


@contextmanager
def peak_growth(samples: list[float], gauge: Callable[[], int] = resident_bytes) -> Iterator[None]:
    """Appends the most that `gauge` rose inside the block."""
    before = peak = gauge()
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
            peak = max(peak, gauge())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    samples.append(max(peak, gauge()) - before)


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
