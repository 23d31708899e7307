"""What each phase of a step took."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

from tms_integrations._base.units import format_bytes


@dataclasses.dataclass
class Phase:
    """One phase of a step.

    Attributes:
        seconds: How long the caller waited for it.
        bytes: What was pushed, or how much of the trainer's or the engines' memory came or went.
            None for the other phases, and for engines without the plugin.
    """

    seconds: float = 0.0
    bytes: int | None = None


class StepTimes(dict[str, Phase]):
    """The phases by name, in the order in which they ran. Print it for a table."""

    @contextlib.contextmanager
    def _timing(self, name: str) -> Iterator[Phase]:
        phase, start = self.setdefault(name, Phase()), time.perf_counter()
        try:
            yield phase
        finally:
            phase.seconds += time.perf_counter() - start

    def __repr__(self) -> str:
        hand_over = sum(phase.seconds for name, phase in self.items() if name != "train")
        rows = [*self.items(), ("all but train", Phase(hand_over))]
        return "\n".join(
            f"{name:<16}{phase.seconds * 1000:>8.0f} ms"
            + ("" if phase.bytes is None else f"{format_bytes(phase.bytes):>13}")
            for name, phase in rows
        )
