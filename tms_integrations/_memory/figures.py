"""The result of `stats()`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from tms_integrations._base.units import format_bytes

_MUCH_LEFT_BEHIND = 512 * 2**20


@dataclasses.dataclass(frozen=True)
class TagStats:
    """One tag's figures.

    Attributes:
        state: "active" or "paused".
        size_bytes: What is allocated under the tag, paused or not.
        device_bytes, host_bytes, disk_bytes: What is held in each place now.
        undefined: Whether the last pause dropped any contents.
        last_move_bytes, last_move_seconds: What the last pause or resume copied, and its time.
        pauses, resumes, failures, pause_seconds, resume_seconds: Totals for this process.
    """

    state: Literal["active", "paused"]
    size_bytes: int
    device_bytes: int
    host_bytes: int
    disk_bytes: int
    undefined: bool
    last_move_bytes: int
    last_move_seconds: float
    pauses: int
    resumes: int
    failures: int
    pause_seconds: float
    resume_seconds: float


class UntaggedTensor(NamedTuple):
    """A GPU tensor outside any tag. `nbytes` is the size of its whole storage."""

    name: str
    nbytes: int
    shape: tuple[int, ...]
    dtype: str


class Stats(Mapping[str, TagStats]):
    """Each tag's figures, and the GPU memory that no tag holds. Print it for a table.

    Attributes:
        untagged_bytes: torch's GPU memory outside any tag.
        other_bytes: The rest of the process's GPU memory, or None if the driver does not tell.
        largest_untagged: The tensors that `stats(largest=...)` asked for, largest first.
    """

    def __init__(
        self, tags: dict[str, TagStats], untagged_bytes: int = 0, other_bytes: int | None = None
    ) -> None:
        self._tags = tags
        self.untagged_bytes = untagged_bytes
        self.other_bytes = other_bytes
        self.largest_untagged: tuple[UntaggedTensor, ...] = ()
        self._sharing: list[str] = []  # notes under the table

    def __getitem__(self, tag: str) -> TagStats:
        return self._tags[tag]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tags)

    def __len__(self) -> int:
        return len(self._tags)

    def as_dict(self) -> dict[str, Any]:
        """Return all figures as a dict of plain values, which `json.dumps` accepts."""
        largest = [one._asdict() for one in self.largest_untagged]
        return {
            "tags": {tag: dataclasses.asdict(figures) for tag, figures in self.items()},
            "untagged_bytes": self.untagged_bytes,
            "other_bytes": self.other_bytes,
            **({"largest_untagged": largest} if largest else {}),
        }

    def __repr__(self) -> str:
        rows = [["tag", "state", "device", "host", "disk", "last move"]]
        for tag, one in self.items():
            sizes = map(format_bytes, (one.device_bytes, one.host_bytes, one.disk_bytes))
            copied = f"{format_bytes(one.last_move_bytes)} in {one.last_move_seconds * 1000:.0f} ms"
            state = one.state + (", contents undefined" if one.undefined else "")
            rows.append([tag, state, *sizes, copied if one.pauses else ""])
        other = "unknown" if self.other_bytes is None else format_bytes(self.other_bytes)
        rows.append(["(torch, outside any tag)", "", format_bytes(self.untagged_bytes), "", "", ""])
        rows.append(["(CUDA context and other)", "", other, "", "", ""])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = (
            "  ".join(
                f"{cell:{align}{width}}"
                for cell, align, width in zip(row, "<<>>>>", widths, strict=True)
            ).rstrip()
            for row in rows
        )
        return "\n".join([*table, *self._sharing, *self._notes()])

    def _notes(self) -> list[str]:
        if self.largest_untagged:
            return ["", "The largest tensors outside any tag:"] + [
                f"{format_bytes(one.nbytes):>12}  {one.name}, {one.shape}, {one.dtype}"
                for one in self.largest_untagged
            ]
        paused = any(one.state == "paused" for one in self.values())
        if paused and self.untagged_bytes >= _MUCH_LEFT_BEHIND:
            return ["", "stats(largest=10) names the largest tensors outside any tag."]
        return []
