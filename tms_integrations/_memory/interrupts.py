"""What Ctrl-C and signal handlers need.

Python runs a signal handler between any two steps of the main thread. The handler may raise, as
Ctrl-C's does, or call the saver, as a job does that is about to be pre-empted. So the code here
waits only on plain locks that the main thread never holds, and keeps its state in single steps.
"""

import contextlib
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from tms_integrations._native.library import raise_in_thread

POLL_SECONDS = 0.05


class Job:
    """Work that is done once or never, by whichever thread gets to it first."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._taken = threading.Lock()
        self._running = threading.Lock()
        self._running.acquire()
        self.finished = False
        self.error: BaseException | None = None

    def run(self) -> None:
        if self._taken.acquire(blocking=False):
            try:
                self._work()
            except BaseException as error:
                self.error = error
            self.finished = True
            self._running.release()

    def start(self) -> None:
        """The thread is no daemon, so the process does not exit in the middle of a transfer."""
        Thread(target=self.run, name="tms-transfer", daemon=False).start()

    def abandon(self) -> bool:
        """Make sure that the work never begins. Returns False if it is too late for that."""
        abandoned = self._taken.acquire(blocking=False)
        self.finished |= abandoned
        return abandoned

    def wait(self, seconds: float = POLL_SECONDS) -> bool:
        """Returns whether the work has ended."""
        return self.finished or self._running.acquire(timeout=seconds) or self.finished

    def settle(self) -> None:
        """Return only when the work has ended or will never begin, whatever interrupts come."""
        while not self.finished:
            with contextlib.suppress(BaseException):
                self.abandon() or self.wait()


class Thread(threading.Thread):
    """A thread of ours."""


def holds(lock: Any) -> bool:
    """Whether this thread holds an RLock, as it may when a handler or a finalizer calls us."""
    return bool(lock._is_owned())


def process_is_exiting() -> bool:
    """Whether Python is waiting only for our threads before it exits."""
    others = (thread for thread in threading.enumerate() if not isinstance(thread, Thread))
    return not any(thread.is_alive() and not thread.daemon for thread in others)


def in_signal_handler(since: FrameType) -> bool:
    """Whether a signal handler was called between an outer frame and the caller's.

    A handler is known by its second argument, which is the frame that it interrupted.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not since:
        for value in frame.f_locals.values():
            if any(one is frame.f_back for one in (value if type(value) is tuple else (value,))):
                return True
        frame = frame.f_back
    return False


def raise_soon(interrupt: BaseException) -> None:
    """Raise an interrupt again on this thread, once it has left code that cannot pass it on."""

    class Again(type(interrupt)):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(*interrupt.args)

    again = type(interrupt) if not interrupt.args else Again
    threading.Timer(POLL_SECONDS, raise_in_thread, (threading.get_ident(), again)).start()
