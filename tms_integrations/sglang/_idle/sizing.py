"""Lets SGLang start beside neighbours without having them release everything.

SGLang takes --mem-fraction-static of the memory that it finds free. So it is shown the memory of
the neighbours that it has spared as free too, and takes as much as it would without them.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

# For graphs and activations. It is more than SGLang sets aside when it chooses the fraction itself.
_DYNAMIC_SHARE = 0.2
# Many modules import this function by name, so it cannot be patched in one place. Other callers
# ask whether a buffer fits, and need the true figure.
_SIZING_FUNCTION = "get_available_gpu_memory"


def share_of_gpu(mem_fraction_static: float) -> float:
    return min(1.0, mem_fraction_static + _DYNAMIC_SHARE)


@contextlib.contextmanager
def counting_as_free(spared_bytes: int) -> Iterator[None]:
    original = torch.cuda.mem_get_info

    def mem_get_info(device: Any = None) -> tuple[int, int]:
        free, total = original(device)
        is_sizing = sys._getframe(1).f_code.co_name == _SIZING_FUNCTION
        return free + spared_bytes * is_sizing, total

    torch.cuda.mem_get_info = mem_get_info
    try:
        yield
    finally:
        torch.cuda.mem_get_info = original
