"""Finds the parts of a tag that hold nothing worth a backup."""

from collections.abc import Collection

from tms_integrations._native import registry
from tms_integrations._torch import allocator


def discardable_ranges(tag: str, storages: Collection[int]) -> list[tuple[int, int]]:
    """The (address, bytes) runs of `tag` that are free, or hold the storages at these addresses.

    torch puts parameters, buffers and plain tensors into the same segments, so this goes by its
    blocks. A block that torch lists as free proves nothing, because the core may have shrunk that
    segment and placed another there. So this starts from whole segments, and takes out what lives.
    """
    if not storages:
        return []
    pieces = {one.address: one.size for one in registry.segments() if one.tag == tag}
    segments = [one for one in allocator.segments() if one["address"] in pieces]
    blocks = (block for one in segments for block in one["blocks"] if block["state"] != "inactive")
    live = {block["address"]: block["size"] for block in blocks}
    of_torch = live.keys() | {one["address"] for one in segments}
    needed = [(address, size) for address, size in live.items() if address not in storages]
    needed += [(address, size) for address, size in pieces.items() if address not in of_torch]

    # A sweep over the edges: how many segments, and how many needed ranges, cover each address.
    edges = [(one["address"], one["total_size"], 1, 0) for one in segments]
    edges += [(address, size, 0, 1) for address, size in needed]
    steps = [(start, a, b) for start, _, a, b in edges]
    steps += [(start + size, -a, -b) for start, size, a, b in edges]
    runs: list[tuple[int, int]] = []
    previous = in_segments = in_needed = 0
    for address, segment_step, needed_step in sorted(steps):
        if in_segments and not in_needed and address > previous:
            start = runs.pop()[0] if runs and sum(runs[-1]) == previous else previous
            runs.append((start, address - start))
        previous, in_segments, in_needed = (
            address,
            in_segments + segment_step,
            in_needed + needed_step,
        )
    return runs
