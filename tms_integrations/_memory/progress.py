"""Runs a long native call while its progress is shown."""

import sys
import time
from collections.abc import Callable

from tms_integrations import settings
from tms_integrations._base import arguments
from tms_integrations._base.log import logger
from tms_integrations._base.units import format_bytes
from tms_integrations._memory import claims, interrupts
from tms_integrations._native.abi import Meter

Progress = Callable[[int, int], object]

_BAR_AFTER_SECONDS = 1.0
_BAR_WIDTH = 24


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


def run_with_progress(
    label: str, work: Callable[[Meter | None], None], progress: Progress | None
) -> None:
    """Call `work`, and report to `progress` or a bar. Ctrl-C does not cut `work` short."""
    arguments.progress(progress)
    bar = _Bar(label) if progress is None and settings.PROGRESS.get() and _on_terminal() else None
    report = bar if progress is None else progress
    if report is None:
        return work(None)
    meter = Meter()
    job = interrupts.Job(lambda: work(meter))
    claim = next(iter(claims.own()), claims.Claim(set()))  # an archive's transfer has none
    try:
        claim.job = job
        job.start()
        _watch(job, meter, report, claim)
    finally:
        job.settle()
        if bar is not None:
            bar.close()
    if job.error is not None:
        raise job.error


def _watch(job: interrupts.Job, meter: Meter, report: Progress | None, claim: claims.Claim) -> None:
    finished = False
    while not finished:
        finished = job.wait()
        done, total = meter.done, meter.total  # read in this order, done never exceeds total
        try:
            claim.callback_frame = sys._getframe()
            if report is not None and (total or finished):
                report(done, total)
        except Exception:
            logger.warning("the progress callback failed, so it is turned off", exc_info=True)
            report = None
        finally:
            claim.callback_frame = None
