"""What state a replica is in, and the errors that say so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tms_integrations._base.log import logger
from tms_integrations._engines.client.protocol import Tag
from tms_integrations.errors import MemorySaverError


@dataclass(frozen=True)
class ReplicaState:
    """One engine, as it was at the end of the last call. `str()` adds the way back to serving.

    Attributes:
        name: The replica's index, with its URL or its kind.
        serving: Whether it takes requests, and has valid weights for them.
        released: The tags that have to be resumed before it can serve.
        weights_valid: False if its weights are undefined or half-updated.
    """

    name: str
    serving: bool
    released: frozenset[Tag]
    weights_valid: bool

    def __str__(self) -> str:
        if self.serving:
            return f"{self.name} is serving"
        facts, calls = ["is not serving"], []
        if self.released:
            facts.append(f"has released {', '.join(sorted(self.released))}")
        if not self.weights_valid:
            facts.append("holds undefined or half-updated weights")
            calls.append("update_weights()")
        if self.weights_valid or self.released - {"weights"}:
            calls.append("resume_memory_occupation()")
        return f"{self.name} {'; '.join(facts)}. To serve again, call {' and then '.join(calls)}"


class RolloutError(MemorySaverError):
    """A call failed on some replicas. It was completed on the others.

    `failures` maps each failed replica's index to its error; `states` holds every replica's state.
    """

    def __init__(
        self,
        message: str,
        failures: Mapping[int, Exception] | None = None,
        states: Sequence[ReplicaState] = (),
    ) -> None:
        super().__init__(message)
        self.failures = dict(sorted((failures or {}).items()))
        self.states = tuple(states)


def report(
    action: str,
    failures: Mapping[int, Exception],
    names: Sequence[str],
    states: Sequence[ReplicaState] = (),
) -> None:
    """Raise one error for all `failures`, if there are any."""
    if not failures:
        return
    lines = [f"{action} failed on {len(failures)} of {len(names)} replicas"]
    for index, error in sorted(failures.items()):
        lines.append(f"  {names[index]}: {str(error) or repr(error)}")
    lines += map(str, states)
    raise RolloutError("\n".join(lines), failures, states) from failures[min(failures)]


def note_states(error: BaseException, states: Sequence[ReplicaState]) -> None:
    """Add the replicas' states as notes to an exception that the caller's own code raised."""
    notes = vars(error).setdefault("__notes__", [])
    for note in map(str, states):
        if note not in notes:
            notes.append(note)
            if not hasattr(error, "add_note"):  # Python 3.10 prints no notes
                logger.warning("%s", note)
