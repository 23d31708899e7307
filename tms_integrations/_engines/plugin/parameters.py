"""Finds the memory that holds nothing but parameters which are about to be overwritten."""

from collections.abc import Collection

from tms_integrations import _memory
from tms_integrations._torch import allocator


def discardable_ranges(tag: str, storages: Collection[int]) -> list[tuple[int, int]]:
    """The (address, bytes) runs of `tag` that are free or hold storages at these addresses.

    torch packs parameters, buffers and plain tensors into the same segments, so this goes by
    its blocks. Neighbours are joined, because only whole chunks can be left out of a backup.
    """
    if not storages:
        return []
    blocks = sorted(
        (block["address"], block["size"])
        for segment in allocator.segments()
        if (managed := _memory.segment_at(segment["address"])) and managed.tag == tag
        for block in segment["blocks"]
        if block["state"] == "inactive" or block["address"] in storages
    )
    runs: list[tuple[int, int]] = []
    for address, size in blocks:
        if runs and sum(runs[-1]) == address:
            runs[-1] = (runs[-1][0], runs[-1][1] + size)
        else:
            runs.append((address, size))
    return runs
