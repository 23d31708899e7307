"""Lets one thread end the calls to engines that other threads are making for it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from tms_integrations._engines.client.protocol import NoAnswerError

_current: ContextVar["Cancellation | None"] = ContextVar("cancellation", default=None)


class Cancellation:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cancelled = False
        self._stoppers: list[Callable[[], object]] = []

    def govern_this_thread(self) -> None:
        _current.set(self)

    def cancel(self) -> None:
        """Stop the calls that are running, and refuse later ones."""
        with self._lock:
            self._cancelled = True
            for stop in self._stoppers:
                stop()

    @contextlib.contextmanager
    def _registered(self, stop: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            if self._cancelled:
                raise NoAnswerError("the call was interrupted")
            self._stoppers.append(stop)
        try:
            yield
        finally:
            with self._lock:
                self._stoppers.remove(stop)


def cancellable(
    stop: Callable[[], object] = lambda: None,
) -> contextlib.AbstractContextManager[None]:
    """Put this around a call, which `stop` ends. It raises if the work is cancelled already."""
    current = _current.get()
    return current._registered(stop) if current else contextlib.nullcontext()
