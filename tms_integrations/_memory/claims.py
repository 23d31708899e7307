"""Keeps transfers of one tag in order, and apart from its open regions.

A claim is a set of tags that one call has to itself. Claims are served in the order in which they
were made. A claim ends when its set is emptied, which is a single step that no interrupt can split.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError, Future
from types import FrameType

from tms_integrations._memory import interrupts, pools
from tms_integrations._memory.tags import quoted, require_active
from tms_integrations.errors import MemorySaverError, OutOfMemoryError

# `with _lock`, never `with _changed`: an interrupt in Condition.__exit__ would leave it held.
_lock = threading.RLock()
_changed = threading.Condition(_lock)
_claims: list["Claim"] = []
_open: dict[object, tuple[str, bool]] = {}  # each open block's tag, and whether it is a capture


@dataclasses.dataclass(eq=False)
class Claim:
    tags: set[str]
    thread: int | None = None  # the caller, until it has handed the work to a thread of ours
    background: bool = False
    outer: Collection["Claim"] = ()  # those of the calls that a handler interrupted to make it
    started: bool = False
    stop_waiting: bool = False  # a resume that has this claim is to wait for room no longer
    cancelled: bool = False
    job: interrupts.Job | None = None  # the work, where it is meant for another thread
    callback_frame: FrameType | None = None  # set while a progress callback runs


def own() -> list[Claim]:
    """This thread's claims. It has more than one only inside a signal handler or a callback."""
    return [claim for claim in _claims if claim.tags and claim.thread == threading.get_ident()]


def _queue(claim: Claim) -> None:
    claim.outer = outer = own()
    for other in outer:
        if other.tags & claim.tags:
            _take_over(other)
    with _lock:
        live = [*filter(lambda other: other.tags, _claims)]
        # A handler's call goes before the call that it interrupted, which cannot end before it.
        place = next((index for index, other in enumerate(live) if other in outer), len(live))
        live.insert(place, claim)
        _claims[:] = live


def _take_over(outer: Claim) -> None:
    if outer.callback_frame and not interrupts.in_signal_handler(since=outer.callback_frame):
        raise MemorySaverError(
            f"a progress callback cannot use {quoted(sorted(outer.tags))}, whose transfer it is "
            "reporting on. Make the call after the transfer has returned"
        )
    if job := outer.job:
        job.run()  # in case its own thread has not been started yet
        while not job.wait():
            pass


def _is_next(claim: Claim) -> bool:
    position = _claims.index(claim)
    return not any(
        other.tags & claim.tags and (other.started or index < position)
        for index, other in enumerate(_claims)
        if other is not claim and other not in claim.outer
    )


def _serve(claim: Claim, work: Callable[[Claim], None]) -> None:
    with _lock:
        while claim.tags and not _is_next(claim):
            if claim.cancelled:
                raise CancelledError
            _changed.wait(interrupts.POLL_SECONDS)  # an interrupt can prevent a notification
        claim.started = True
    work(claim)


def notify() -> None:
    """Let waiting calls look again, after a claim has lost tags."""
    with _lock:
        _changed.notify_all()


def run(tags: Collection[str], work: Callable[[Claim], None]) -> None:
    """Call `work` under a claim. A context manager could be interrupted before it ended it."""
    claim = Claim(set(tags), threading.get_ident())
    try:
        _queue(claim)
        _serve(claim, work)
    finally:
        claim.tags.clear()
        notify()


def stop_waiting_for_room(tags: Collection[str]) -> None:
    """Have resumes of these tags give up, if they find no room."""
    for claim in [*_claims]:
        if not claim.tags.isdisjoint(tags):
            claim.stop_waiting = True


class _Handle(Future[None]):
    """A future that can be cancelled for as long as its work is only waiting."""

    def __init__(self, claim: Claim, work: Callable[[Claim], None], may_wait: bool) -> None:
        super().__init__()
        self._claim, self._may_wait = claim, may_wait
        self.job = interrupts.Job(lambda: self._run(work))

    def _run(self, work: Callable[[Claim], None]) -> None:
        try:
            try:
                _serve(self._claim, work)
            finally:
                self._claim.tags.clear()
                notify()
        except BaseException as error:
            if self._claim.cancelled and isinstance(error, CancelledError | OutOfMemoryError):
                super().cancel()
                self.set_running_or_notify_cancel()
            else:
                self.set_exception(error)
        else:
            self.set_result(None)

    def running(self) -> bool:
        return not self.done()

    def cancel(self) -> bool:
        """An attempt that is under way is finished first. If it succeeds, this returns False."""
        if self._may_wait and not self.done():
            self._claim.cancelled = self._claim.stop_waiting = True
            while not (self.done() or self.job.wait()):
                pass
        return self.cancelled()


def run_in_background(
    tags: Collection[str], work: Callable[[Claim], None], *, may_wait: bool = False
) -> "Future[None]":
    """The claim is queued before this returns, so later calls on its tags keep their order."""
    claim = Claim(set(tags), threading.get_ident(), background=True)
    handle = _Handle(claim, work, may_wait)
    claim.job = handle.job
    try:
        _queue(claim)
        if interrupts.holds(_lock) or interrupts.holds(pools.lock):
            handle.job.run()  # the caller is a signal handler, and no other thread could go on
        else:
            handle.job.start()
        return handle
    except BaseException:  # Ctrl-C, or no thread could be started
        if handle.job.abandon():
            claim.tags.clear()
        raise
    finally:
        claim.thread = None


@contextlib.contextmanager
def opened(tag: str, *, capture: bool = False) -> Iterator[None]:
    """Mark a region or capture as open, so that its tag cannot be paused meanwhile.

    torch hands out cached blocks without asking the core, so they would be unmapped memory.
    """
    entry = object()

    def mark(_: Claim) -> None:
        require_active(tag, "capture a graph" if capture else "enter a region")
        _open[entry] = tag, capture

    try:
        run([tag], mark)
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
