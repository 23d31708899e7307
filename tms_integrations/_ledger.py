"""Which tags are open, moving and paused, and what each has been through."""

import contextlib
import dataclasses
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from tms_integrations import _native
from tms_integrations._units import format_bytes
from tms_integrations.errors import MemorySaverError, PausedMemoryError


@dataclasses.dataclass
class History:
    last_move_seconds: float = 0.0
    pauses: int = 0
    resumes: int = 0
    failures: int = 0
    pause_seconds: float = 0.0
    resume_seconds: float = 0.0


class Ledger:
    def __init__(self) -> None:
        # Tag -> where it was paused. Guards read it without a lock, so it is never replaced.
        self.paused: dict[str, str] = {}
        self.history: defaultdict[str, History] = defaultdict(History)
        self._changed = threading.Condition()
        self._open: Counter[str] = Counter()
        self._captures = 0
        self._claimed: set[str] = set()

    def refuse_paused(self, tag: str, action: str) -> None:
        site = self.paused.get(tag)
        if site is not None:
            size = format_bytes(_native.tag_bytes(tag).size_bytes)
            raise PausedMemoryError(
                f"cannot {action}: tag {tag!r} ({size}) was paused at {site}. "
                f"Call resume({tag!r}) first"
            )

    @contextlib.contextmanager
    def opened(self, tag: str, *, capture: bool = False) -> Iterator[None]:
        """torch hands out cached blocks without asking us, so an open tag cannot be paused."""
        with self._changed:
            self._changed.wait_for(lambda: tag not in self._claimed)
            self.refuse_paused(tag, "capture a graph" if capture else "enter a region")
            self._open[tag] += 1
            self._captures += capture
        try:
            yield
        finally:
            with self._changed:
                self._open[tag] -= 1
                self._captures -= capture

    @contextlib.contextmanager
    def claimed(self, tags: Collection[str]) -> Iterator[None]:
        """One move at a time for each tag. The block may end in another thread."""
        with self._changed:
            self._changed.wait_for(lambda: self._claimed.isdisjoint(tags))
            self._claimed.update(tags)
        try:
            yield
        finally:
            with self._changed:
                self._claimed.difference_update(tags)
                self._changed.notify_all()

    def refuse_open(self, tags: Collection[str]) -> None:
        with self._changed:
            if self._captures:
                raise MemorySaverError("a graph is being captured. Pause after the capture")
            if still_open := [tag for tag in tags if self._open[tag]]:
                raise MemorySaverError(
                    f"a region of {still_open[0]!r} is open. Leave it first, in every thread"
                )
