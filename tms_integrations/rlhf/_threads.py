"""Runs one piece of work for each replica, all at once."""

import threading
from collections.abc import Callable, Collection, Mapping

from tms_integrations._engines.client.cancelling import Cancellation


class Jobs:
    """The work starts at once, but that at the indexes in `here` takes turns in `finish`."""

    def __init__(self, work: Mapping[int, Callable[[], object]], here: Collection[int]) -> None:
        self._work, self._here = work, here
        self._failures: dict[int, Exception] = {}
        self._cancellation = Cancellation()
        # These are daemon threads, so that a stalled engine cannot keep the trainer from exiting.
        self._threads = [
            threading.Thread(target=self._run_elsewhere, args=[index], name="tms-rlhf", daemon=True)
            for index in work
            if index not in here
        ]
        try:
            for thread in self._threads:
                thread.start()
        except BaseException:
            self.cancel()
            raise

    def finish(self) -> dict[int, Exception]:
        """Returns the errors by index, once all the work has ended. Ctrl-C cancels it at once."""
        try:
            for index in self._here:
                self._run(index)
            for thread in self._threads:
                thread.join()
        except BaseException:
            self.cancel()
            raise
        return self._failures

    def cancel(self) -> None:
        self._cancellation.cancel()

    def _run(self, index: int) -> None:
        try:
            self._work[index]()
        except Exception as error:
            self._failures[index] = error

    def _run_elsewhere(self, index: int) -> None:
        self._cancellation.govern_this_thread()
        self._run(index)
