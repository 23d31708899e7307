"""What a process tells its neighbours. GPUs are named by UUID, and times are `time.monotonic()`."""

import dataclasses
import enum
import json
import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Change = Literal["start", "wake", "release"]


class Depth(enum.IntEnum):
    """How much an engine has released. Each depth includes those before it."""

    AWAKE = 0
    NO_CACHE = 1
    NO_WEIGHTS = 2
    NO_CONTEXT = 3


class Gift(NamedTuple):
    """The bytes on each GPU that an engine frees by going to `depth` from the depth before it."""

    depth: int
    frees: Mapping[str, int]


@dataclass(frozen=True)
class Notice:
    """One process, or one engine that takes turns, with all of its ranks."""

    kind: str  # "engine" or "trainer"
    name: str
    state: str  # for people
    gpus: Sequence[str] = ()
    idle_since: float | None = None  # None while it works
    held_bytes: int = 0
    released_bytes: int = 0
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    pid: int = field(default_factory=os.getpid)  # in its own PID namespace, so only for people

    # The rest is for engines that take turns.
    ranks: Sequence[str] = ()  # the ids of its processes' own notices, which hold the bytes
    gifts: Sequence[Gift] = ()
    headroom: Mapping[str, int] = field(default_factory=dict)  # what its requests may allocate
    queued_since: float | None = None  # None while it needs no room
    asks: Mapping[str, int] = field(default_factory=dict)  # a neighbour's id, and a depth
    change: Change | None = None  # how it is changing its memory now

    def __str__(self) -> str:
        return f"{self.name!r} (pid {self.pid})"

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def from_json(cls, text: str) -> "Notice":
        """Fields of a later release are left out. Raises ValueError if `text` is no notice."""
        try:
            given = json.loads(text)
            known = {one.name: given[one.name] for one in dataclasses.fields(cls)}
            known["gifts"] = [Gift(*gift) for gift in known["gifts"]]
        except (KeyError, TypeError) as error:
            raise ValueError(f"not a notice: {error!r}") from None
        return cls(**known)
