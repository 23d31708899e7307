"""The memory of an engine's ranks, as what it needs to wake and what it can give away."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tms_integrations._neighbours import Depth, Gift, Need

# A resume's temporary buffers, and the last few MiB, which the driver does not hand out.
_SPARE_BYTES = 320 << 20


class Footprint(NamedTuple):
    """One rank's memory, whether it is released or not. `EngineMemory.footprint` makes it."""

    gpu: str
    notice_id: str
    cache_bytes: int
    weights_bytes: int  # with graphs, and whatever else is released with the weights
    context_bytes: int  # with all that torch holds outside any tag
    headroom_bytes: int

    def freed_at(self, depth: Depth) -> int:
        return (0, self.cache_bytes, self.weights_bytes, self.context_bytes)[depth]


def depths_between(shallow: Depth, deep: Depth) -> list[Depth]:
    """The depths that an engine reaches on its way from `shallow` to `deep`."""
    return [depth for depth in Depth if shallow < depth <= deep]


def gifts(ranks: Sequence[Footprint], depths: Collection[Depth]) -> list[Gift]:
    return [Gift(depth, _by_gpu(ranks, [r.freed_at(depth) for r in ranks])) for depth in depths]


def headroom(ranks: Sequence[Footprint]) -> dict[str, int]:
    return _by_gpu(ranks, [rank.headroom_bytes for rank in ranks])


def needs(ranks: Sequence[Footprint], depths: Collection[Depth]) -> dict[str, Need]:
    """The room to take back what was freed at `depths`, and to serve requests."""
    least = _by_gpu(ranks, [sum(map(rank.freed_at, depths)) for rank in ranks])
    more = _by_gpu(ranks, [rank.headroom_bytes + _SPARE_BYTES for rank in ranks])
    return {gpu: Need(least[gpu], least[gpu] + more[gpu]) for gpu in least}


def _by_gpu(ranks: Sequence[Footprint], sizes: Sequence[int]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for rank, size in zip(ranks, sizes, strict=True):
        totals[rank.gpu] += size
    return dict(totals)
