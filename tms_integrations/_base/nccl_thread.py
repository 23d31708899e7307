"""The thread that makes every call to one NCCL group, so that no caller can get stuck in NCCL."""

import atexit
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures

CLOSED = "the group was closed"
_POLL_SECONDS = 0.0005
_ABORT_SECONDS = 5.0

_Job = tuple[Callable[[], None], "futures.Future[None]"]


class NcclThread:
    """NCCL blocks without limit while it connects, and an abort meanwhile can crash the process.

    So this thread also aborts the group, once it is closed or a job has failed. It is left behind
    if NCCL never returns to it.
    """

    def __init__(self, timeout: float, abort: Callable[[], None]) -> None:
        self.timeout = timeout
        self._why_closed: futures.Future[str] = futures.Future()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._work, args=(abort,), name="tms-nccl", daemon=True
        )
        # A thread that comes back from torch while Python shuts down would abort the process.
        atexit.register(self.close_and_wait)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._why_closed.done()

    def require_open(self) -> None:
        if self.closed:
            raise RuntimeError(self._why_closed.result())

    def begin(self, work: Callable[[], None]) -> "futures.Future[None]":
        """The future ends only if `work` succeeds. A failure closes the group."""
        done: futures.Future[None] = futures.Future()
        self._jobs.put((work, done))
        return done

    def run(self, work: Callable[[], None]) -> bool:
        """Returns False after the timeout. Raises RuntimeError, with the cause, if it is closed."""
        self.require_open()
        done = self.begin(work)
        ends: list[futures.Future[None] | futures.Future[str]] = [done, self._why_closed]
        futures.wait(ends, self.timeout, futures.FIRST_COMPLETED)  # type: ignore[misc]
        if not done.done():
            self.require_open()
        return done.done()

    def wait_until(self, finished: Callable[[], bool]) -> None:
        """For a job that waits for the GPU. It raises if the group is closed meanwhile."""
        while not finished():
            self.require_open()
            time.sleep(_POLL_SECONDS)

    def close(self, why: str = CLOSED) -> None:
        """Have the group aborted. Any thread may call this, and it does not wait."""
        with contextlib.suppress(futures.InvalidStateError):
            self._why_closed.set_result(why)
            self._jobs.put(None)

    def close_and_wait(self) -> bool:
        """Returns False if the thread is still stuck in NCCL."""
        self.close()
        self._thread.join(min(self.timeout, _ABORT_SECONDS))
        return not self._thread.is_alive()

    def _work(self, abort: Callable[[], None]) -> None:
        try:
            while job := self._jobs.get():
                work, done = job
                work()
                del job, work  # The caller may free its tensors as soon as it is told.
                done.set_result(None)
        except Exception as error:
            self.close(str(error))  # Its traceback would keep the job's tensors alive.
        with contextlib.suppress(Exception):  # The group is given up either way.
            abort()
        atexit.unregister(self.close_and_wait)
