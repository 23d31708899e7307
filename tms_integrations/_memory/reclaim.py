"""Gives back the GPU memory that no tensor uses: torch's cache, and what is dead in our pools."""

import gc
import threading
from collections.abc import Callable

import torch

from tms_integrations._base.log import logger
from tms_integrations._base.units import format_bytes
from tms_integrations._memory import checks, graph_pools, interrupts, pools, routes, tags
from tms_integrations._native import abi, registry
from tms_integrations._torch import allocator
from tms_integrations.errors import MemorySaverError

# A pool keeps this much room for later tensors, unless memory has run out.
_ROOM_ALLOWED = 32 * 2**20
# torch rounds a segment up by at most this.
_ROUNDING = 20 * 2**20
# The driver counts some memory as free that it does not hand out. That is 13 MiB on an H200, and
# this allows for more on other GPUs.
_WITHHELD = 64 * 2**20
_LOCK_SECONDS = 5
# This only ends a race with threads that keep allocating while the GPU is really full.
MOST_RETRIES = 8


def trim(*, thorough: bool = False) -> None:
    """Free torch's cache and the dead memory of all tags. Does nothing during a capture.

    With `thorough`, also give up what is otherwise kept because it will probably be used again.
    """
    _with_pools_locked(lambda: _trim(thorough))


def for_allocation(nbytes: int, retry: Callable[[], bool]) -> None:
    """Make room for an allocation that has failed, and `retry` it.

    Other threads that use our pools wait until after the retry, so they cannot take that room. A
    thread outside any region can, so the reclaim is repeated if any tensor was made or freed.
    """
    device = torch.cuda.current_device()

    def reclaim_and_retry() -> None:
        for _ in range(MOST_RETRIES):
            outdated = _change_detector({device})
            _trim(thorough=True)
            _compact(device, nbytes + _ROUNDING + _WITHHELD)
            if retry() or not outdated():
                return

    _with_pools_locked(reclaim_and_retry)


def for_resume(paused: list[str]) -> Callable[[], bool]:
    """Take back all that torch can give, before a resume gives up or starts to wait.

    The result tells whether a tensor has since been made or freed, so that there may be more.
    """
    if not torch.cuda.is_initialized() or routes.captures:
        return lambda: False
    gc.collect()
    torch.cuda.ipc_collect()
    devices = {segment.device for segment in registry.segments() if segment.tag in paused}
    devices.discard(abi.CPU)
    outdated = _change_detector(devices)
    trim(thorough=True)
    for device in devices:
        _compact(device, 2**63)
    return outdated


def _change_detector(devices: set[int]) -> Callable[[], bool]:
    before = {device: allocator.counters(device).changes for device in devices}
    return lambda: any(allocator.counters(device).changes != before[device] for device in devices)


def _with_pools_locked(work: Callable[[], None]) -> None:
    """Skips the work at times when nothing can be freed."""
    if not torch.cuda.is_initialized() or checks.capturing() or routes.this_thread_captures():
        return
    # A signal handler or a finalizer can get here while the thread that it interrupted is half way
    # through changing the pools, and may then be waiting for a thread that gets here.
    if interrupts.holds(pools.lock):
        return
    try:
        # Freeing waits for the device, which would invalidate another thread's capture.
        if pools.lock.acquire(timeout=_LOCK_SECONDS) and not routes.captures:
            work()
    finally:
        if interrupts.holds(pools.lock):
            pools.lock.release()


def _trim(thorough: bool) -> None:
    routes.leave_all()
    graph_pools.retire_unused(shared_too=thorough)
    if not tags.is_paused("default"):
        pools.retire_plain_pools()
    allocator.empty_cache()
    pools.free_unused(0 if thorough else _ROOM_ALLOWED)
    routes.enter()


def _compact(device: int, wanted_free: int) -> None:
    """This unmaps live memory for a moment, so it is done only if nothing else can use the GPU."""
    alone = [thread.ident for thread in threading.enumerate()] == [threading.get_ident()]
    has_native_threads = allocator.in_backward_pass() or (
        torch.distributed.is_available() and torch.distributed.is_initialized()
    )
    if alone and not has_native_threads and not routes.captures and _stranded_bytes():
        try:
            registry.compact(device, wanted_free)
        except MemorySaverError as error:  # nothing is lost, and the caller reports the shortage
            logger.warning("could not free the memory between tensors: %s", str(error))


def _stranded_bytes() -> dict[str, int]:
    """For each tag, the GPU memory that lies unused between its segments."""
    counts = {tag: registry.tag_bytes(tag) for tag in registry.tag_names()}
    unused = {
        tag: one.device_bytes - one.size_bytes for tag, one in counts.items() if not one.cpu_bytes
    }
    return {tag: nbytes for tag, nbytes in unused.items() if nbytes > 2 * 2**20}


def advice() -> str:
    """Names the dead memory that could not be freed, and the remedy. Empty if there is little."""
    parts = [
        f"{format_bytes(nbytes)} lie unused between the tensors of tag {tag!r}: pause and resume "
        "that tag to free them"
        for tag, nbytes in _stranded_bytes().items()
        if nbytes > _ROOM_ALLOWED
    ]
    dead = room = 0
    for segment in allocator.segments() if torch.cuda.is_initialized() else []:
        unused = segment["total_size"] - segment["active_size"]
        if not segment["active_size"]:
            dead += unused
        elif not registry.owns(segment["address"]):
            room += unused
    if dead > _ROOM_ALLOWED:
        parts.append(
            f"{format_bytes(dead)} are cached for CUDA graphs or for pools that are in use: delete "
            "the graphs, or end the capture or the use_mem_pool block, to free them"
        )
    if room > _ROOM_ALLOWED:
        parts.append(
            f"{format_bytes(room)} lie unused beside tensors outside any tag: call "
            "torch.cuda.empty_cache() after freeing large tensors and before making small ones"
        )
    return "; ".join(parts)
