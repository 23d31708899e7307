"""torch's CUDA caching allocator: pools and snapshots. Checked on torch 2.11 and 2.14."""

import ctypes
import functools
from typing import Any, NamedTuple

import torch

from tms_integrations._torch.lifetime import immortalize
from tms_integrations._torch.patches import unpatched

PoolId = tuple[int, int]
_NO_SUCH_POOL = (0, 2**62)


class Counters(NamedTuple):
    """One device's totals over all pools, which are far quicker to get than a snapshot."""

    reserved_bytes: int
    dead_bytes: int  # in segments that no tensor uses
    room_bytes: int  # beside tensors, in segments for tensors of over 1 MiB
    changes: int  # allocations and frees so far


@functools.cache
def _custom_allocator(callbacks: tuple[int, int]) -> Any:
    allocator = torch._C._cuda_customAllocator(*callbacks)  # type: ignore[attr-defined]
    immortalize(allocator)
    return allocator


def new_pool(callbacks: tuple[int, int] | None, device: int) -> torch.cuda.MemPool:
    """A pool that takes its segments from two C functions, or else from cudaMalloc.

    End it with `release_pool`. It is never destroyed, because on torch 2.11 the destructor aborts
    the process if any pool is in use at that moment.
    """
    with torch.cuda.device(device):
        pool = torch.cuda.MemPool(callbacks and _custom_allocator(callbacks))
    immortalize(pool)
    return pool


def release_pool(pool: PoolId, device: int) -> None:
    """Drop one reference. After the last, empty_cache() frees the pool's unused segments."""
    unpatched("_cuda_releasePool")(device, pool)


def enter_pool(pool: PoolId, device: int) -> None:
    """This thread allocates from the pool. Of several, the one that was entered last wins."""
    unpatched("_cuda_beginAllocateCurrentThreadToPool")(device, pool)


def leave_pool(pool: PoolId, device: int) -> None:
    """End `enter_pool`, from any thread, or a capture's use of a pool. Else do nothing."""
    try:
        unpatched("_cuda_endAllocateToPool")(device, pool)
    except RuntimeError:
        return
    release_pool(pool, device)


def empty_cache() -> None:
    """On 2.11 this frees nothing while any thread has entered any pool."""
    unpatched("_cuda_emptyCache")()


def counters(device: int) -> Counters:
    # Not _cuda_memoryStats, which on 2.14 lists every pool that there has ever been.
    stats = torch._C._accelerator_getDeviceStats(device)
    reserved, active, beside = (
        stats[f"{name}_bytes"]["all"]["current"]
        for name in ("reserved", "active", "inactive_split")
    )
    room = stats["inactive_split_bytes"]["large_pool"]["current"]
    blocks = stats["active"]["all"]
    return Counters(
        reserved, reserved - active - beside, room, blocks["allocated"] + blocks["freed"]
    )


def _snapshot(pool: PoolId) -> dict[str, Any]:
    """Without the recorded history, which can take seconds to read."""
    # torch 2.11 drops a reference to each of these arguments that it never took.
    for argument in (*pool, False):
        immortalize(argument)
    return torch._C._cuda_memorySnapshot((*pool, False))


def segments(pool: PoolId = (0, 0)) -> list[dict[str, Any]]:
    """torch's snapshot of one pool's segments, or of all."""
    return list(_snapshot(pool)["segments"])


def expandable_segments_are_on() -> bool:
    return bool(_snapshot(_NO_SUCH_POOL)["allocator_settings"]["expandable_segments"])


def clear_cublas_workspaces() -> None:
    """torch makes new ones when it needs them. Graphs would go on using the old addresses."""
    torch._C._cuda_clearCublasWorkspaces()


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def forked_after_cuda_started() -> bool:
    return bool(torch.cuda._is_in_bad_fork())


def add_to_error(error: int, text: str) -> None:
    """Append to the message of the C++ exception, a c10::Error, at this address."""
    cpp, c10 = ctypes.CDLL("libstdc++.so.6"), ctypes.CDLL("libc10.so")
    string_class = "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE"
    string = (ctypes.c_uint64 * 4)()  # room for a std::string
    cpp[f"_Z{string_class}C1EPKcRKS3_"](string, text.encode(), string)
    c10[f"_ZN3c105Error11add_contextE{string_class}E"](ctypes.c_void_p(error), string)
    cpp[f"_Z{string_class}D1Ev"](string)
