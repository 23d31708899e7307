"""Which pool each thread allocates from.

A thread has a stack of routes, one for each open region or `disable()` block. To reclaim memory,
any thread may take all threads out of their pools. The shim then has each of them call `enter`
before it next allocates, so that no tensor misses its tag.
"""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from tms_integrations._memory import pools
from tms_integrations._memory.pools import Pool, Source, lock
from tms_integrations._native import abi, preload, shim
from tms_integrations._torch import allocator


@dataclasses.dataclass(eq=False)
class Route:
    device: int
    # None where someone else's pool or a capture is in charge. torch prefers the pool that was
    # entered last, so no route below this one may enter a pool until it has ended.
    source: Source | None
    key: object = None  # by which `close` finds it


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack: list[Route] = []
        self.bypasses: dict[int, Route] = {}  # around torch's own cache, by device
        self.capture: weakref.ref[Any] | None = None


_thread = _Thread()
_entered: dict[Route, Pool] = {}  # of all threads
_bypassed_devices: list[int] = []
captures: weakref.WeakSet[Any] = weakref.WeakSet()  # the graphs that any thread is capturing


def enter() -> None:
    """Put this thread into the pool of its innermost route on each device, if it is not there."""
    with lock:
        for device in _thread.bypasses.keys() - _bypassed_devices:
            _leave(_thread.bypasses.pop(device))
        for device in _bypassed_devices:
            _thread.bypasses.setdefault(device, Route(device, Source(None, device)))
        innermost = _thread.bypasses | {route.device: route for route in _thread.stack}
        for route in innermost.values():
            if route.source is not None and route not in _entered:
                _enter(route, route.source)
        shim.up_to_date(bool(innermost))


def _enter(route: Route, source: Source) -> None:
    try:
        _entered[route] = pool = pools.take(source)
        if graph := _captured_graph():
            pool.graphs.add(graph)
        allocator.enter_pool(pool.id, route.device)
    except BaseException:  # Ctrl-C
        _leave(route)
        raise


def _leave(route: Route) -> None:
    if pool := _entered.get(route):
        allocator.leave_pool(pool.id, route.device)
        pools.put_back(_entered.pop(route))


def leave_all() -> None:
    """Take every thread out of its pools. Hold the lock, and call `enter` before releasing it."""
    if _entered and not captures and shim.hold():
        for route in [*_entered]:
            _leave(route)


def open_route(device: int, source: Source | None, key: object) -> None:
    _thread.stack.append(Route(device, source, key))
    enter()


def close(key: object, stack: list[Route] | None = None) -> None:
    """End the routes that have this key, in this thread's stack or in the one that is given."""
    stack = _thread.stack if stack is None else stack
    with lock:
        for route in [route for route in stack if route.key == key]:
            _leave(route)
            stack.remove(route)
        enter()


@contextlib.contextmanager
def routed(source: Source) -> Iterator[None]:
    """Inside, this thread's tensors on the source's device come from one of its pools."""
    key, stack = object(), _thread.stack  # the garbage collector may end the block on any thread
    try:
        try:
            open_route(source.device, source, key)
            yield
        finally:
            close(key, stack)
    except BaseException:  # Ctrl-C may have cut `close` short
        close(key, stack)
        raise


def state_source(device: int) -> Source:
    return Source(abi.NO_ZONE, device, for_state=True)


def devices() -> set[int]:
    """Where this thread has a route."""
    return {route.device for route in _thread.stack}


def bypass_cache(on_devices: list[int]) -> None:
    """Keep all threads away from torch's own cache on these devices, because it is paused."""
    with lock:
        _bypassed_devices[:] = on_devices
        shim.hold()
        leave_all()
        enter()


def _captured_graph() -> Any:
    return _thread.capture and _thread.capture()


def this_thread_captures() -> bool:
    return _captured_graph() is not None


def begin_capture(graph: Any, device: int) -> None:
    """Until `end_capture`, no pool is left, and what torch makes for itself stays out of tags."""
    with lock:
        captures.add(graph)
        if _thread.stack or preload.managed():
            open_route(device, state_source(device), id(graph))
        open_route(device, None, id(graph))
        _thread.capture = weakref.ref(graph)


def end_capture(graph: Any) -> None:
    _thread.capture = None
    captures.discard(graph)
    close(id(graph))
