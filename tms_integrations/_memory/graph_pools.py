"""Pools for captures. They are apart from regions' pools, whose blocks a replay would overwrite."""

import contextlib
from collections.abc import Iterator

from tms_integrations._memory.pools import Pool, Source, lock
from tms_integrations._native import registry
from tms_integrations._torch.allocator import PoolId

# A pool is found by its own id, and by any handle of a caller's that it stands in for.
_by_handle: dict[tuple[Source, PoolId], Pool] = {}
_shared: dict[Source, PoolId] = {}  # the handles that `shared_handle` has given out
_leased: list[tuple[Pool, PoolId | None]] = []  # each with the handle that its capture was given


def _find(source: Source, handle: PoolId | None) -> Pool:
    pool = (_by_handle.get((source, handle)) if handle else None) or Pool(source)
    _by_handle[source, pool.id] = _by_handle[source, handle or pool.id] = pool
    return pool


def shared_handle(tag: str, device: int) -> PoolId:
    """The handle of the tag's shared pool, which stays valid for the life of the process."""
    source = Source(registry.zone(tag, "graph"), device)
    with lock:
        if source not in _shared:
            _shared[source] = _find(source, None).id
        return _shared[source]


def current_id(handle: PoolId) -> PoolId:
    """What a handle stands for now. A shared pool that was retired gets a successor."""
    with lock:
        sources = (source for source, shared in _shared.items() if shared == handle)
        return next((_find(source, handle).id for source in sources), handle)


def id_in_capture(handle: PoolId, device: int) -> PoolId:
    """As `current_id`, but the handle that a running capture was given names its pool."""
    with lock:
        ids = (
            pool.id for pool, given in _leased if (given, pool.source.device) == (handle, device)
        )
        return next(ids, None) or current_id(handle)


@contextlib.contextmanager
def lease(tag: str, device: int, handle: PoolId | None) -> Iterator[PoolId]:
    """Our pool for a caller's handle. Without a handle, a new one."""
    with lock:
        retire_unused()
        pool = _find(Source(registry.zone(tag, "graph"), device), handle)
        _leased.append((pool, handle))
    try:
        yield pool.id
    finally:
        with lock:
            _leased.remove((pool, handle))


def retire_unused(*, shared_too: bool = False) -> None:
    """Retire the pools that no graph uses. A shared one is kept if possible, for its id."""
    with lock:
        shared = {_by_handle.get(key) for key in _shared.items()}
        for pool in {*_by_handle.values()} - {pool for pool, _ in _leased}:
            if pool.in_use() or (pool in shared and not (shared_too and pool.unused_bytes()[0])):
                continue
            for key in [key for key, value in _by_handle.items() if value is pool]:
                del _by_handle[key]
            pool.retire()
