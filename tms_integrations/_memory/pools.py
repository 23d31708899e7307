"""The torch memory pools through which CUDA tensors reach the core."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator

import torch

from tms_integrations._memory import checks
from tms_integrations._native import allocators, registry
from tms_integrations._torch import allocator
from tms_integrations._torch.allocator import PoolId

# A region that grew by this much is checked for as much idle memory when it ends.
_WORTH_TRIMMING = 64 * 2**20


class Pool:
    """A torch pool whose segments belong to one zone."""

    def __init__(self, zone: int, device: int) -> None:
        self._pool = allocator.new_pool(allocators.cuda_callbacks(zone), device)
        self.id: PoolId = self._pool.id
        self.device = device

    def receiving(self) -> contextlib.AbstractContextManager[None]:
        """This thread allocates from the pool. The innermost such block wins."""
        return torch.cuda.use_mem_pool(self._pool, self.device)

    def idle_bytes(self) -> int:
        return sum(
            one["total_size"] for one in allocator.segments(self.id) if not one["active_size"]
        )

    def has_graphs(self) -> bool:
        return bool(self._pool.use_count() > 1)

    def retire(self) -> None:
        allocator.retire_pool(self.id, self.device)


class RegionPools:
    """torch lets a pool be entered only once at a time, so each open region leases its own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: defaultdict[str, defaultdict[tuple[int, int], list[Pool]]]
        self._idle = defaultdict(lambda: defaultdict(list))

    @contextlib.contextmanager
    def lease(self, tag: str, zone: int, device: int) -> Iterator[None]:
        with self._lock:
            idle = self._idle[tag][zone, device]
            pool = idle.pop() if idle else None
        pool = pool or Pool(zone, device)
        size_before = registry.tag_bytes(tag).size_bytes
        try:
            with pool.receiving():
                yield
        finally:
            grown = registry.tag_bytes(tag).size_bytes - size_before
            if grown >= _WORTH_TRIMMING and pool.idle_bytes() >= _WORTH_TRIMMING:
                pool.retire()
                empty_cache()
            else:
                with self._lock:
                    self._idle[tag][zone, device].append(pool)

    def retire(self, tag: str) -> None:
        with self._lock:
            idle = self._idle.pop(tag, defaultdict(list))
        for pools in idle.values():
            for pool in pools:
                pool.retire()


class GraphPools:
    """Pools for captures. They are apart from regions', whose blocks a replay would overwrite."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._lasting: dict[tuple[str, int], Pool] = {}
        # By tag, device, and each handle that stands for the pool: its own id, or a caller's.
        self._by_handle: dict[tuple[str, int, PoolId], Pool] = {}
        self._leased: list[Pool] = []

    def _make(self, tag: str, device: int) -> Pool:
        pool = Pool(registry.zone(tag, "graph"), device)
        self._by_handle[tag, device, pool.id] = pool
        return pool

    def lasting(self, tag: str, device: int) -> PoolId:
        with self._lock:
            if (tag, device) not in self._lasting:
                self._lasting[tag, device] = self._make(tag, device)
            return self._lasting[tag, device].id

    @contextlib.contextmanager
    def lease(self, tag: str, device: int, handle: PoolId | None) -> Iterator[PoolId]:
        """Our pool for a caller's handle. Without a handle, a new one."""
        with self._lock:
            self.retire_unused()
            pool = self._by_handle.get((tag, device, handle)) if handle else None
            pool = pool or self._make(tag, device)
            if handle:
                self._by_handle[tag, device, handle] = pool
            self._leased.append(pool)
        try:
            yield pool.id
        finally:
            with self._lock:
                self._leased.remove(pool)

    def retire_unused(self) -> None:
        with self._lock:
            others = {*self._by_handle.values()} - {*self._lasting.values(), *self._leased}
            unused = {pool for pool in others if not pool.has_graphs()}
            self._by_handle = {k: pool for k, pool in self._by_handle.items() if pool not in unused}
        for pool in unused:
            pool.retire()


def trim(*tags: str) -> None:
    """Free the segments of these tags that no tensor uses, and torch's own cache."""
    for tag in tags:
        region_pools.retire(tag)
    graph_pools.retire_unused()
    empty_cache()


def empty_cache() -> None:
    if torch.cuda.is_initialized() and not checks.capturing():
        torch.cuda.empty_cache()


region_pools = RegionPools()
graph_pools = GraphPools()
