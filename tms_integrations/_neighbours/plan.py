"""Chooses which neighbours have to give way, and how far."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tms_integrations._neighbours.notices import Depth, Gift, Notice


class Need(NamedTuple):
    """The bytes that an engine needs on one GPU."""

    least: int  # With less, it cannot go on.
    wanted: int  # It goes on with less only if its neighbours have no more to give.


class _Candidate(NamedTuple):
    giver: Notice
    gift: Gift

    def on(self, gpu: str) -> int:
        """An engine without its KV cache serves no request, so its headroom comes free too."""
        headroom = self.giver.headroom.get(gpu, 0) if self.gift.depth == Depth.NO_CACHE else 0
        return self.gift.frees.get(gpu, 0) + headroom

    def cost(self) -> tuple[bool, bool, int, float, str]:
        """Contexts come last, and busy neighbours after idle ones. Then caches before weights."""
        since, depth = self.giver.idle_since, self.gift.depth
        return depth == Depth.NO_CONTEXT, since is None, depth, since or 0.0, self.giver.id


def obtainable(gpu: str, neighbours: Iterable[Notice], deepest: Depth = Depth.NO_CONTEXT) -> int:
    """The bytes that would come free on a GPU if every neighbour gave way as far as `deepest`."""
    gifts = (gift for one in neighbours for gift in one.gifts if gift.depth <= deepest)
    return sum(gift.frees.get(gpu, 0) for gift in gifts)


def choose_asks(
    needs: Mapping[str, Need], free: Mapping[str, int], neighbours: Sequence[Notice]
) -> dict[str, int]:
    """The depth to ask of each neighbour, by its id. Empty if nobody has to give way."""
    candidates = [_Candidate(one, gift) for one in neighbours for gift in one.gifts]
    candidates.sort(key=_Candidate.cost)
    lacking = {gpu: _lacking(gpu, needs[gpu], free[gpu], neighbours, candidates) for gpu in needs}

    # Start from everything, and spare the costliest candidates that the rest can make up for.
    for candidate in reversed(candidates.copy()):
        rest = [other for other in candidates if other is not candidate]
        deeper = (
            o for o in rest if o.giver is candidate.giver and o.gift.depth > candidate.gift.depth
        )
        if not any(deeper) and all(_total(rest, gpu) >= lacking[gpu] for gpu in needs):
            candidates = rest
    return {one.giver.id: one.gift.depth for one in candidates}  # A giver's deepest comes last.


def _lacking(
    gpu: str, need: Need, free: int, neighbours: Sequence[Notice], candidates: Sequence[_Candidate]
) -> int:
    """The bytes to ask for on one GPU."""
    unclaimed = free - sum(one.headroom.get(gpu, 0) for one in neighbours)
    if need.wanted - unclaimed <= _total(candidates, gpu):
        return need.wanted - unclaimed
    # It will have to do with less anyway, so a context is asked for only if it is indispensable.
    without_contexts = _total([one for one in candidates if one.gift.depth < Depth.NO_CONTEXT], gpu)
    return max(without_contexts, min(need.least - unclaimed, _total(candidates, gpu)))


def _total(candidates: Iterable[_Candidate], gpu: str) -> int:
    return sum(candidate.on(gpu) for candidate in candidates)
