"""Finds out who holds the process's GPU memory."""

import dataclasses

import torch

from tms_integrations._base.units import format_bytes
from tms_integrations._memory import tags, transfers, untagged
from tms_integrations._memory.figures import Stats, TagStats
from tms_integrations._memory.sharing import holder, owner
from tms_integrations._native import abi, nvml, registry
from tms_integrations._torch import allocator


def stats(largest: int = 0) -> Stats:
    """Each tag's figures, and the GPU memory that no tag holds."""
    known = tags.select()
    sharing = _sharing_notes()  # first, because what a holder has let go of may come free
    raw = {tag: registry.tag_bytes(tag) for tag in known}
    figures = {tag: _tag_stats(tag, counts) for tag, counts in raw.items()}
    if not torch.cuda.is_initialized():
        return Stats(figures, 0, 0)
    outside, total = _untagged_bytes(), nvml.process_bytes()
    tagged = sum(counts.device_bytes - counts.cpu_bytes for counts in raw.values())
    found = Stats(figures, outside, None if total is None else max(0, total - tagged - outside))
    found._sharing = sharing
    if largest:
        found.largest_untagged = untagged.largest(largest)
    return found


def _sharing_notes() -> list[str]:
    imported = holder.imported_bytes().items()
    notes = [
        *(f"{one}, which cannot be paused meanwhile" for one in owner.holders()),
        *owner.kept_by_orphans(),
        *(f"this process holds {format_bytes(size)} of process {pid}" for pid, size in imported),
    ]
    return [f"Shared: {note}." for note in notes]


def _tag_stats(tag: str, raw: abi.TagBytes) -> TagStats:
    return TagStats(
        state="paused" if raw.paused else "active",
        size_bytes=raw.size_bytes,
        device_bytes=raw.device_bytes,
        host_bytes=raw.host_bytes,
        disk_bytes=raw.disk_bytes,
        undefined=bool(raw.undefined),
        last_move_bytes=raw.last_move_bytes,
        **dataclasses.asdict(transfers.history[tag]),
    )


def _untagged_bytes() -> int:
    if torch.cuda.get_allocator_backend() != "native":  # it has no snapshots, and no regions
        return sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))
    segments = allocator.segments()
    return sum(one["total_size"] for one in segments if not registry.owns(one["address"]))
