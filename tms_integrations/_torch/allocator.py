"""torch's CUDA caching allocator: pools and snapshots. Checked on torch 2.11 and 2.14."""

import ctypes
import functools
from typing import Any

import torch

PoolId = tuple[int, int]


def _immortalize(thing: object) -> None:
    """Keep an object from ever being destroyed, even when the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


@functools.cache
def _custom_allocator(callbacks: tuple[int, int]) -> Any:
    allocator = torch._C._cuda_customAllocator(*callbacks)  # type: ignore[attr-defined]
    _immortalize(allocator)
    return allocator


def new_pool(callbacks: tuple[int, int], device: int) -> torch.cuda.MemPool:
    """A pool that takes its segments from two C functions. End it with `retire_pool`.

    It is never destroyed, because on torch 2.11 the destructor aborts the process if any pool is
    in use at that moment.
    """
    with torch.cuda.device(device):
        pool = torch.cuda.MemPool(_custom_allocator(callbacks))
    _immortalize(pool)
    return pool


def retire_pool(pool: PoolId, device: int) -> None:
    """From now on the pool hands out nothing, and empty_cache() frees its unused segments."""
    torch._C._cuda_releasePool(device, pool)


def segments(pool: PoolId = (0, 0)) -> list[dict[str, Any]]:
    """torch's snapshot of one pool's segments, or of all."""
    # torch 2.11 drops a reference to each of these arguments that it never took.
    for argument in (*pool, False):
        _immortalize(argument)
    return list(torch.cuda.memory_snapshot(pool, include_traces=False))


def uses_expandable_segments() -> bool:
    """Whether the option is on now, or memory that was allocated under it is still there."""
    snapshot = torch.cuda.memory._snapshot()
    return snapshot["allocator_settings"]["expandable_segments"] or any(
        segment["is_expandable"] for segment in snapshot["segments"]
    )


def forked_after_cuda_started() -> bool:
    return bool(torch.cuda._is_in_bad_fork())
