"""Runs a long native call while its progress is shown."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from tms_integrations import settings
from tms_integrations._native import Meter, logger
from tms_integrations._units import format_bytes

Progress = Callable[[int, int], object]

_POLL_SECONDS = 0.05
_BAR_AFTER_SECONDS = 1.0
_BAR_WIDTH = 24


def in_background(work: Callable[[], None], name: str) -> "Future[None]":
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    _start(future, work, name)
    return future


def _start(future: "Future[None]", work: Callable[[], None], name: str) -> None:
    """The thread is no daemon, so the process does not exit under a move."""

    def main() -> None:
        if not (future.running() or future.set_running_or_notify_cancel()):
            return
        try:
            work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=main, name=f"tms-{name}").start()


class _Bar:
    def __init__(self, label: str) -> None:
        self._label = label[:32]
        self._start = time.monotonic()
        self._drawn = False

    def __call__(self, done: int, total: int) -> None:
        if total == 0 or time.monotonic() - self._start < _BAR_AFTER_SECONDS:
            return
        filled = "#" * (_BAR_WIDTH * done // total)
        amounts = f"{format_bytes(done)} / {format_bytes(total)}"
        sys.stderr.write(f"\r{self._label} [{filled:-<{_BAR_WIDTH}}] {amounts}\x1b[K")
        sys.stderr.flush()
        self._drawn = True

    def close(self) -> None:
        if self._drawn:
            sys.stderr.write("\n")


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # there is none, or it is closed
        return False


def run(label: str, work: Callable[[Meter | None], None], progress: Progress | None) -> None:
    """Call `work`. Neither Ctrl-C nor a failing callback cuts it short."""
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be callable, not {type(progress).__name__}")
    bar = _Bar(label) if progress is None and settings.PROGRESS.get() and _on_terminal() else None
    report = bar if progress is None else progress
    if report is None:
        work(None)
        return

    meter = Meter()
    future: Future[None] = Future()
    try:
        _start(future, lambda: work(meter), "move")
        _watch(future, meter, report)
    finally:
        # After Ctrl-C, which can come while the thread starts: the move never begins, or it ends.
        while not future.done():
            with contextlib.suppress(BaseException):
                if not future.cancel():
                    future.exception()
        if bar is not None:
            bar.close()
    future.result()


def _watch(future: "Future[None]", meter: Meter, report: Progress) -> None:
    finished = False
    while not finished:
        finished = bool(wait([future], _POLL_SECONDS).done)
        done, total = meter.done, meter.total  # in this order, done never passes total
        try:
            if total or finished:
                report(done, total)
        except Exception:
            logger.warning("the progress callback failed, and is called no more", exc_info=True)
            return
