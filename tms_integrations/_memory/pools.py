"""The torch memory pools through which CUDA tensors reach the core.

torch frees nothing of a pool that can still be entered. So a pool is kept for as long as it wastes
little, and is then retired: torch frees its dead segments, and the core takes back the room beside
its live tensors. Hold `lock` for every call in this module.
"""

import threading
import weakref
from collections import defaultdict
from typing import Any, NamedTuple

from tms_integrations._native import abi, allocators, registry
from tms_integrations._torch import allocator

# A retired pool whose tensors take less than this is not worth shrinking again.
_WORTH_WATCHING = 2**20

lock = threading.RLock()


class Source(NamedTuple):
    """What a pool is for. Pools with the same source are interchangeable."""

    zone: int | None  # None for torch's own cudaMalloc, which the preloaded hook may take over
    device: int
    for_state: bool = False  # torch's own state, which would pin the segments that it shared


class Pool:
    def __init__(self, source: Source) -> None:
        callbacks = None if source.zone is None else allocators.cuda_callbacks(source.zone)
        self._pool = allocator.new_pool(callbacks, source.device)
        self.id: allocator.PoolId = self._pool.id
        self.source = source
        # Graphs that were being captured when the pool was entered. They use its freed blocks.
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self.shrunk_to: dict[int, int] = {}  # each segment's live bytes, when it was last shrunk

    def in_use(self) -> bool:
        return bool(self.graphs or self._pool.use_count() > 1)

    def unused_bytes(self) -> tuple[int, int]:
        """The bytes of its dead segments, and those beside the tensors in its other segments."""
        sizes = [(one["total_size"], one["active_size"]) for one in allocator.segments(self.id)]
        dead = sum(total for total, active in sizes if not active)
        return dead, sum(total - active for total, active in sizes) - dead

    def retire(self) -> None:
        """From now on nothing is allocated from it, and empty_cache() frees its dead segments."""
        allocator.release_pool(self.id, self.source.device)


_idle: defaultdict[Source, list[Pool]] = defaultdict(list)
_retired: list[Pool] = []
_examined: dict[int, tuple[int, int]] = {}  # for each device: torch's changes, and the room allowed


def take(source: Source) -> Pool:
    """torch lets a pool be entered only once at a time, so each thread takes one for itself."""
    for pool in reversed(_idle[source]):
        if not pool.graphs:
            _idle[source].remove(pool)
            return pool
    return Pool(source)


def put_back(pool: Pool) -> None:
    _idle[pool.source].append(pool)


def dead_bytes(source: Source) -> int:
    return sum(pool.unused_bytes()[0] for pool in _idle[source])


def retire_plain_pools() -> None:
    """Retire the pools that have no zone. Their memory may belong to a tag that is to be paused."""
    for source in [source for source in _idle if source.zone is None]:
        for pool in _idle.pop(source):
            _retire(pool)


def free_unused(room_allowed: int) -> None:
    """Free dead segments, and the room in any pool that has more of it than `room_allowed`."""
    for device in {source.device for source in _idle} | {pool.source.device for pool in _retired}:
        now = allocator.counters(device)
        changes, allowed_before = _examined.get(device, (-1, 0))
        # Snapshots are slow with many tensors, so none is taken if it can show nothing new.
        if now.changes == changes and room_allowed >= allowed_before:
            continue
        if now.dead_bytes or now.room_bytes > room_allowed or not room_allowed:
            _retire_wasteful(device, room_allowed)
            _retired[:] = [one for one in _retired if one.source.device != device or _shrink(one)]
        _examined[device] = now.changes, room_allowed


def _retire(pool: Pool) -> None:
    pool.retire()
    _retired.append(pool)


def _is_wasteful(pool: Pool, room_allowed: int) -> bool:
    dead, room = pool.unused_bytes()
    if pool.source.zone == abi.NO_ZONE:
        # Nothing can take back the room in ordinary memory, so retiring the pool would lose it.
        return dead > (room_allowed if room else 0)
    return dead > 0 or room > room_allowed


def _retire_wasteful(device: int, room_allowed: int) -> None:
    pools = [pool for source, idle in _idle.items() if source.device == device for pool in idle]
    wasteful = [pool for pool in pools if not pool.in_use() and _is_wasteful(pool, room_allowed)]
    for pool in wasteful:
        _idle[pool.source].remove(pool)
        _retire(pool)
    if wasteful:
        allocator.empty_cache()


def _shrink(pool: Pool) -> bool:
    """Give the core the room in a retired pool. Returns whether more may come free later."""
    live = 0
    for segment in allocator.segments(pool.id):
        address, active = segment["address"], segment["active_size"]
        if registry.owns(address):
            live += active
            # Only what has changed, because the core would first wait for a transfer of the tag.
            if active < pool.shrunk_to.get(address, segment["total_size"]):
                free = [block for block in segment["blocks"] if block["state"] == "inactive"]
                registry.shrink(address, [(one["address"], one["size"]) for one in free])
                pool.shrunk_to[address] = active
    return live >= _WORTH_WATCHING
