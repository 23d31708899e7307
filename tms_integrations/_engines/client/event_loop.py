"""Blocking calls into an engine whose methods are coroutines of one event loop."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.01
_takeover = threading.Lock()
_driven: set[asyncio.AbstractEventLoop] = set()


def running_here() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def run(coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    """Run `coroutine` on `loop`, which may be idle or running, but not in this thread."""
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        # Another caller may stop running the loop when its own coroutine ends, so keep checking.
        while not future.done():
            if not _take_over(loop):
                concurrent.futures.wait([future], _POLL_SECONDS)
            elif running_here():  # A thread cannot run two loops.
                thread = threading.Thread(target=_drive, args=(loop, future), daemon=True)
                thread.start()
                thread.join()
            else:
                _drive(loop, future)
    finally:
        future.cancel()  # after Ctrl-C
    return future.result()


def _take_over(loop: asyncio.AbstractEventLoop) -> bool:
    with _takeover:
        if loop.is_running() or loop in _driven:
            return False
        _driven.add(loop)
        return True


def _drive(loop: asyncio.AbstractEventLoop, future: concurrent.futures.Future[Any]) -> None:
    try:
        done = loop.create_future()
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set_result, None))
        loop.run_until_complete(done)
    finally:
        _driven.discard(loop)
