"""Keeps transfers of one tag in order, and apart from its open regions, whatever Ctrl-C does.

Python can raise KeyboardInterrupt between any two steps of the main thread, and this module holds
all the code that allows for that. A claim is a set of tags that one transfer has to itself. It ends
when the set is emptied, which is a single step that no interrupt can split.
"""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future

from tms_integrations._memory.tags import require_active
from tms_integrations.errors import MemorySaverError

_RECHECK_SECONDS = 0.5  # an interrupt can prevent a notification, so waiters also poll

# `with _lock`, never `with _changed`: an interrupt in Condition.__exit__ would leave it held.
_lock = threading.RLock()
_changed = threading.Condition(_lock)
_claims: list[set[str]] = []
_open: dict[object, tuple[str, bool]] = {}  # each open block's tag, and whether it is a capture


def _wait_until_unclaimed(tags: Collection[str]) -> None:
    while not all(claim.isdisjoint(tags) for claim in _claims):
        _changed.wait(_RECHECK_SECONDS)


def _begin(claim: set[str]) -> None:
    with _lock:
        _wait_until_unclaimed(claim)
        _claims[:] = [*filter(None, _claims), claim]


def _notify() -> None:
    with _lock:
        _changed.notify_all()


@contextlib.contextmanager
def opened(tag: str, *, capture: bool = False) -> Iterator[None]:
    """Mark a region or capture as open, so that its tag cannot be paused meanwhile.

    torch hands out cached blocks without asking the core, so they would be unmapped memory.
    """
    entry = object()
    try:
        with _lock:
            _wait_until_unclaimed([tag])
            require_active(tag, "capture a graph" if capture else "enter a region")
            _open[entry] = tag, capture
        yield
    finally:
        _open.pop(entry, None)


def require_closed(tags: Collection[str]) -> None:
    entries = _open.copy().values()
    if any(capture for _, capture in entries):
        raise MemorySaverError("a graph is being captured. Pause after the capture")
    if still_open := [tag for tag, _ in entries if tag in tags]:
        raise MemorySaverError(
            f"a region of {still_open[0]!r} is open. Leave it first, in every thread"
        )


def run(tags: Collection[str], work: Callable[[], None]) -> None:
    """Call `work` under a claim. A context manager could be interrupted before it ended it."""
    claim = set(tags)
    try:
        _begin(claim)
        work()
    finally:
        claim.clear()
        _notify()


def run_in_background(tags: Collection[str], work: Callable[[], None]) -> "Future[None]":
    """The tags are claimed before this returns, so later calls on them keep their order."""
    claim = set(tags)
    owner = threading.Lock()  # whichever thread gets this first has to end the claim

    def claimed_work() -> None:
        if owner.acquire(blocking=False):
            try:
                work()
            finally:
                claim.clear()
                _notify()

    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    try:
        _begin(claim)
        _start(future, claimed_work)
        return future
    except BaseException:  # Ctrl-C, or no thread could be started
        if owner.acquire(blocking=False):
            claim.clear()
        raise


def run_watched(work: Callable[[], None], watch: Callable[["Future[None]"], None]) -> None:
    """Call `work` on another thread and `watch` on this one.

    After an interrupt, `work` has either ended or will never begin.
    """
    future: Future[None] = Future()
    try:
        _start(future, work)
        watch(future)
    finally:
        while not future.done():
            with contextlib.suppress(BaseException):
                if not future.cancel():
                    future.exception()
    future.result()


def _start(future: "Future[None]", work: Callable[[], None]) -> None:
    """The thread is no daemon, so the process does not exit in the middle of a transfer."""

    def main() -> None:
        if not (future.running() or future.set_running_or_notify_cancel()):
            return
        try:
            work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=main, name="tms-transfer").start()
