"""Who holds the process's memory."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch

from tms_integrations import _native, _pools
from tms_integrations._runtime import runtime
from tms_integrations._units import format_bytes


@dataclasses.dataclass(frozen=True)
class TagStats:
    """One tag's figures. docs/api.md describes each."""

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


class Stats(Mapping[str, TagStats]):
    """Each tag's figures, and the GPU memory that no tag holds. Print it for a table."""

    def __init__(
        self, tags: dict[str, TagStats], untagged_bytes: int = 0, other_bytes: int | None = None
    ) -> None:
        self._tags = tags
        self.untagged_bytes = untagged_bytes
        self.other_bytes = other_bytes

    def __getitem__(self, tag: str) -> TagStats:
        return self._tags[tag]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tags)

    def __len__(self) -> int:
        return len(self._tags)

    def as_dict(self) -> dict[str, Any]:
        """The same as plain values, for JSON."""
        return {
            "tags": {tag: dataclasses.asdict(figures) for tag, figures in self.items()},
            "untagged_bytes": self.untagged_bytes,
            "other_bytes": self.other_bytes,
        }

    def __repr__(self) -> str:
        rows = [["tag", "state", "device", "host", "disk", "last move"]]
        for tag, one in self.items():
            sizes = map(format_bytes, (one.device_bytes, one.host_bytes, one.disk_bytes))
            moved = f"{format_bytes(one.last_move_bytes)} in {one.last_move_seconds * 1000:.0f} ms"
            state = one.state + (", contents undefined" if one.undefined else "")
            rows.append([tag, state, *sizes, moved if one.pauses else ""])
        other = "unknown" if self.other_bytes is None else format_bytes(self.other_bytes)
        rows.append(["(torch, outside any tag)", "", format_bytes(self.untagged_bytes), "", "", ""])
        rows.append(["(CUDA context and other)", "", other, "", "", ""])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(
                f"{cell:{align}{width}}"
                for cell, align, width in zip(row, "<<>>>>", widths, strict=True)
            ).rstrip()
            for row in rows
        )


def tag_stats(tag: str) -> TagStats:
    raw = _native.tag_bytes(tag)
    return TagStats(
        state="paused" if raw.paused else "active",
        size_bytes=raw.size_bytes,
        device_bytes=raw.device_bytes,
        host_bytes=raw.host_bytes,
        disk_bytes=raw.disk_bytes,
        undefined=bool(raw.undefined),
        last_move_bytes=raw.last_move_bytes,
        **dataclasses.asdict(runtime.ledger.history[tag]),
    )


def collect() -> Stats:
    tags = {tag: tag_stats(tag) for tag in runtime.tags()}
    if not torch.cuda.is_initialized():
        return Stats(tags, 0, 0)
    untagged = _untagged_bytes()
    share = _process_share()
    if share is None:
        return Stats(tags, untagged)
    tagged = sum(raw.device_bytes - raw.cpu_bytes for raw in map(_native.tag_bytes, tags))
    return Stats(tags, untagged, max(0, share - tagged - untagged))


def _untagged_bytes() -> int:
    if torch.cuda.get_allocator_backend() != "native":  # it has no snapshots, and no regions
        return sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))
    return sum(one["total_size"] for one in _pools.segments() if not _native.owns(one["address"]))


@functools.cache
def _nvml() -> Any:
    with contextlib.suppress(Exception):  # no package, no library or no driver
        import pynvml

        pynvml.nvmlInit()
        return pynvml
    return None


def _process_share() -> int | None:
    """None where NVML does not know our process id, as in many containers."""
    nvml = _nvml()
    if nvml is None:
        return None
    shares = []
    for index in range(nvml.nvmlDeviceGetCount()):
        with contextlib.suppress(nvml.NVMLError):
            users = nvml.nvmlDeviceGetComputeRunningProcesses(
                nvml.nvmlDeviceGetHandleByIndex(index)
            )
            shares += [u.usedGpuMemory for u in users if u.pid == os.getpid() and u.usedGpuMemory]
    return sum(shares) if shares else None
