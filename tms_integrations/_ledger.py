"""Which tags are open, moving and paused, and what each has been through."""

import contextlib
import dataclasses
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from tms_integrations import _native
from tms_integrations._units import format_bytes
from tms_integrations.errors import MemorySaverError, PausedMemoryError

_RECHECK_SECONDS = 0.5  # Ctrl-C can cut a notification off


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
        # Taken by itself, since Ctrl-C can land in a Condition's __exit__ and leave it held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._open: dict[object, tuple[str, bool]] = {}  # the tag, and whether it is a capture
        self._claims: list[set[str]] = []  # emptied when they end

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
        entry = object()
        try:
            with self._lock:
                self._wait_until_unclaimed([tag])
                self.refuse_paused(tag, "capture a graph" if capture else "enter a region")
                self._open[entry] = tag, capture
            yield
        finally:
            self._open.pop(entry, None)  # in one step, which Ctrl-C cannot split

    def claim(self, tags: set[str]) -> None:
        """One move at a time for each tag. The claim lasts until `tags` is emptied."""
        with self._lock:
            self._wait_until_unclaimed(tags)
            self._claims = [*filter(None, self._claims), tags]

    def run_claimed(self, tags: set[str], work: Callable[[], None], *, held: bool = False) -> None:
        """No context manager: Ctrl-C can come between its steps, and leave the claim behind."""
        try:
            if not held:
                self.claim(tags)
            work()
        finally:
            tags.clear()
            with self._lock:
                self._changed.notify_all()

    def _wait_until_unclaimed(self, tags: Collection[str]) -> None:
        while not all(claim.isdisjoint(tags) for claim in self._claims):
            self._changed.wait(_RECHECK_SECONDS)

    def refuse_open(self, tags: Collection[str]) -> None:
        entries = self._open.copy().values()
        if any(capture for _, capture in entries):
            raise MemorySaverError("a graph is being captured. Pause after the capture")
        if still_open := [tag for tag, _ in entries if tag in tags]:
            raise MemorySaverError(
                f"a region of {still_open[0]!r} is open. Leave it first, in every thread"
            )
