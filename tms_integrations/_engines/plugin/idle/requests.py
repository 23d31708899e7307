"""The requests that wait for their engine."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

R = TypeVar("R")  # whatever the engine calls a request


@dataclass(frozen=True)
class Admit(Generic[R]):
    """Give these requests to the engine now, in this order."""

    requests: list[R]


@dataclass(frozen=True)
class Refuse(Generic[R]):
    """Answer these requests with a 503 that gives the cause."""

    requests: list[R]
    cause: str


class HeldRequests(Generic[R]):
    """Keeps requests in the order of their arrival, and counts their waits in `totals`."""

    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self.wait_seconds = 0.0
        self._held: list[tuple[float, R]] = []

    def __len__(self) -> int:
        return len(self._held)

    def add(self, request: R) -> None:
        self._held.append((time.monotonic(), request))

    def admit(self) -> Admit[R]:
        return Admit(self._take(lambda *_: True))

    def longest_wait(self) -> float:
        return time.monotonic() - self._held[0][0]

    def refuse(self, cause: str, after_seconds: float) -> Refuse[R]:
        """Those that have waited so long."""
        requests = self._take(lambda waited, _: waited >= after_seconds)
        self.totals["refused_requests"] += len(requests)
        return Refuse(requests, cause)

    def drop(self, matches: Callable[[R], bool]) -> list[R]:
        return self._take(lambda _, request: matches(request))

    def _take(self, is_due: Callable[[float, R], bool]) -> list[R]:
        now, taken, kept = time.monotonic(), [], []
        for since, request in self._held:
            if is_due(now - since, request):
                taken.append(request)
                self.wait_seconds += now - since
            else:
                kept.append((since, request))
        self._held = kept
        self.totals["waited_requests"] += len(taken)
        return taken
