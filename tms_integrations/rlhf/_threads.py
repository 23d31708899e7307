"""Runs one piece of work for each replica, all at once."""

import threading
from collections.abc import Callable, Collection, Mapping

from tms_integrations._engines.client.cancelling import Cancellation


def run_all(
    work: Mapping[int, Callable[[], object]], here: Collection[int]
) -> dict[int, Exception]:
    """Returns the errors by index, once all the work has ended. Ctrl-C cancels it at once.

    The work at the indexes in `here` takes turns on the calling thread.
    """
    failures: dict[int, Exception] = {}
    cancellation = Cancellation()

    def attempt(index: int) -> None:
        try:
            work[index]()
        except Exception as error:
            failures[index] = error

    def attempt_elsewhere(index: int) -> None:
        cancellation.govern_this_thread()
        attempt(index)

    here = here or list(work)[:1]
    # These are daemon threads, so that a stalled engine cannot keep the trainer from exiting.
    threads = [
        threading.Thread(target=attempt_elsewhere, args=(index,), name="tms-rlhf", daemon=True)
        for index in work
        if index not in here
    ]
    try:
        for thread in threads:
            thread.start()
        for index in here:
            attempt(index)
        for thread in threads:
            thread.join()
    except BaseException:
        cancellation.cancel()
        raise
    return failures
