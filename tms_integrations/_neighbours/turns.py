"""Lets engines take turns at the GPUs' memory.

An engine that needs room joins a queue, in the order of arrival. The first in the queue asks its
neighbours to give way, and takes its turn once the room is free. It waits for all of its GPUs at
once, and gives way itself while it waits, so no two engines can wait for each other.

An engine announces a change before it looks for changes that conflict with it. Of two that begin at
once, at least one therefore sees the other, and steps back.
"""

import dataclasses
import time
from collections.abc import Iterable, Mapping
from typing import Any

from tms_integrations._base.log import warn_once
from tms_integrations._base.units import format_bytes
from tms_integrations._native import nvml
from tms_integrations._neighbours import folder, plan
from tms_integrations._neighbours.notices import Change, Depth, Notice
from tms_integrations._neighbours.plan import Need

_QUIET_SECONDS = 1.0  # between readings of the folder, while nobody rings
_ASKED_SECONDS = 0.05  # the same while a neighbour waits, since it rings no bell if it is killed
_DYING_SECONDS = 2.0  # for the driver to free the memory of a process whose notice has gone
_DOING = {"start": "is starting", "wake": "is waking", "release": "is releasing its memory"}


def _in_conflict(change: Change, neighbours: Iterable[Notice]) -> list[Notice]:
    """An engine that starts measures the free memory, so nobody else may even release any."""
    changing = [one for one in neighbours if one.change is not None]
    return [
        one for one in changing if "start" in (change, one.change) or change == one.change == "wake"
    ]


def _names(notices: Iterable[Notice]) -> str:
    return " and ".join(map(str, notices))


class Turns:
    """One engine's part in taking turns. No call waits. Use it from one thread.

    Attributes:
        obstacle: Why the last `take` returned False.
        askers: Those who ask the engine to give way, as `asked` last found them.
    """

    def __init__(self, name: str) -> None:
        """Raises OSError if the folder cannot be used."""
        self.obstacle = ""
        self.askers: list[Notice] = []
        self._notice = Notice("engine", name, "starting")
        self._listing = folder.Listing()
        self._listing.write(self._notice)
        self._queued_since: float | None = None
        self._next_reading = 0.0
        self._last_seen: dict[str, float] = {}  # each neighbour that the engine met while starting

    def describe(self, **fields: Any) -> None:
        """Change fields of the engine's notice."""
        self._notice = dataclasses.replace(self._notice, **fields)
        try:
            self._listing.write(self._notice)
        except OSError as error:  # `asked` tries again.
            warn_once(f"this engine cannot tell its neighbours of its state: {error.strerror}")

    def asked(self) -> Depth:
        """How far the neighbours want the engine to give way. Cheap enough for every step."""
        now, own_id = time.monotonic(), self._notice.id
        if self._listing.has_rung() or now >= self._next_reading:
            try:
                self.askers = [one for one in self._neighbours() if own_id in one.asks]
            except OSError:  # `take` reports it to whoever it keeps waiting.
                self.askers = []
            self._next_reading = now + (_ASKED_SECONDS if self.askers else _QUIET_SECONDS)
        return Depth(max(one.asks[own_id] for one in self.askers)) if self.askers else Depth.AWAKE

    def take(self, needs: Mapping[str, Need], change: Change) -> bool:
        """Join the queue or go on in it. After True, the room is the engine's until `finish`."""
        if self._queued_since is None:
            self._queued_since = time.monotonic()
            self.describe(queued_since=self._queued_since)
        try:
            obstacle = self._make_room(needs, change)
            if obstacle is None:
                self.describe(change=change)
                obstacle = self._make_room(needs, change)
        except OSError as error:
            obstacle = f"the neighbours' notices cannot be used: {error}"
        if obstacle is None:
            return True
        self.obstacle = obstacle
        self.describe(change=None)
        return False

    def spared_bytes(self, gpu: str) -> int:
        """The caches and weights on a GPU that the neighbours have and could give."""
        return plan.obtainable(gpu, self._neighbours(), Depth.NO_WEIGHTS)

    def begin_release(self) -> bool:
        """After True, the engine may release memory until `finish`."""
        try:
            if not _in_conflict("release", self._neighbours()):
                self.describe(change="release")
                if not _in_conflict("release", self._neighbours()):
                    return True
        except OSError:
            return True  # An engine that its neighbours cannot see can still sleep.
        self.describe(change=None)
        return False

    def finish(self, **fields: Any) -> None:
        """End a change, and `describe` its outcome at the same moment."""
        self.describe(change=None, **fields)

    def leave_queue(self) -> None:
        if self._queued_since is not None:
            self._queued_since = None
            self.describe(queued_since=None, asks={})

    def close(self) -> None:
        self._listing.remove()

    def _neighbours(self) -> list[Notice]:
        """Raises OSError unless they, in turn, can read all that the engine has described."""
        self._listing.write(self._notice)
        own, gpus = self._notice.id, set(self._notice.gpus)
        return [e for e in folder.read_notices() if e.id != own and not gpus.isdisjoint(e.gpus)]

    def _make_room(self, needs: Mapping[str, Need], change: Change) -> str | None:
        """Returns None if the room is there, and otherwise what is in the way."""
        neighbours = self._neighbours()
        if change == "start" and self._one_has_just_ended(neighbours):
            return "a neighbour has just ended, and its memory may not be free yet"
        if in_the_way := _in_conflict(change, neighbours):
            return " and ".join(f"{one} {_DOING[str(one.change)]}" for one in in_the_way)
        place = (self._queued_since, self._notice.id)
        if ahead := [
            e for e in neighbours if e.queued_since is not None and (e.queued_since, e.id) < place
        ]:
            self._ask({})
            return f"the queue for the GPU has {_names(ahead)} ahead of it"

        # Read after the notices, so that whatever they no longer offer counts as free.
        free = {gpu: nvml.gpu_memory(gpu).free for gpu in needs}
        for gpu, need in needs.items():
            if (most := free[gpu] + plan.obtainable(gpu, neighbours)) < need.least:
                # Others may pass, until it can be helped.
                self.describe(queued_since=None, asks={})
                return _shortage(gpu, need.least, most, neighbours)
        self.describe(queued_since=self._queued_since)

        asks = plan.choose_asks(needs, free, neighbours)
        if not asks:
            self._ask({})
            return None
        # An ask stands until it is met, or a busy neighbour would take new requests again.
        for one in neighbours:
            standing = self._notice.asks.get(one.id, Depth.AWAKE)
            if any(gift.depth <= standing for gift in one.gifts):
                asks[one.id] = max(standing, asks.get(one.id, Depth.AWAKE))
        self._ask(asks)
        return f"{_names(one for one in neighbours if one.id in asks)} did not give way in time"

    def _one_has_just_ended(self, neighbours: list[Notice]) -> bool:
        now = time.monotonic()
        self._last_seen |= {one.id: now for one in neighbours}
        return any(0 < now - seen < _DYING_SECONDS for seen in self._last_seen.values())

    def _ask(self, asks: Mapping[str, int]) -> None:
        if asks != (before := self._notice.asks):
            self.describe(asks=asks)
            for notice_id in {*before, *asks}:
                folder.ring(notice_id)


def _shortage(gpu: str, needed: int, most: int, neighbours: list[Notice]) -> str:
    keepers = [e for e in neighbours if e.kind == "trainer" and e.held_bytes and gpu in e.gpus]
    return (
        f"it needs {format_bytes(needed)} on GPU {nvml.gpu_memory(gpu).number}, and at most "
        f"{format_bytes(most)} can be made free. The rest is held by processes that do not give "
        f"way{f', such as {_names(keepers)}' if keepers else ''}"
    )
