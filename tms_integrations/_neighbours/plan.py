"""Chooses which neighbours have to give way, and how far."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tms_integrations._neighbours.entries import Depth, Entry, Offer


class Need(NamedTuple):
    """The bytes that an engine needs on one GPU."""

    least: int  # With less, it cannot go on.
    wanted: int  # It goes on with less only if its neighbours have no more to give.


class _Gift(NamedTuple):
    giver: Entry
    offer: Offer

    def on(self, gpu: str) -> int:
        """An engine without its KV cache serves no request, so its headroom comes free too."""
        headroom = self.giver.headroom.get(gpu, 0) if self.offer.depth == Depth.NO_CACHE else 0
        return self.offer.frees.get(gpu, 0) + headroom

    def cost(self) -> tuple[bool, bool, int, float, str]:
        """Contexts come last, and busy neighbours after idle ones. Then caches before weights."""
        since, depth = self.giver.idle_since, self.offer.depth
        return depth == Depth.NO_CONTEXT, since is None, depth, since or 0.0, self.giver.id


def obtainable(gpu: str, free: int, neighbours: Iterable[Entry]) -> int:
    """The most that could be free on a GPU if every neighbour gave all that it offers."""
    return free + _total(_gifts(neighbours), gpu)


def choose_asks(
    needs: Mapping[str, Need], free: Mapping[str, int], neighbours: Sequence[Entry]
) -> dict[str, int]:
    """The depth to ask of each neighbour, by its id. Empty if nobody has to give way."""
    gifts = sorted(_gifts(neighbours), key=_Gift.cost)
    lacking = {gpu: _lacking(gpu, needs[gpu], free[gpu], neighbours, gifts) for gpu in needs}

    # Start from everything, and spare the costliest gifts that the rest can make up for.
    for gift in reversed(gifts.copy()):
        rest = [other for other in gifts if other is not gift]
        deeper = (o for o in rest if o.giver is gift.giver and o.offer.depth > gift.offer.depth)
        if not any(deeper) and all(_total(rest, gpu) >= lacking[gpu] for gpu in needs):
            gifts = rest
    return {gift.giver.id: gift.offer.depth for gift in gifts}  # A giver's deepest comes last.


def _lacking(
    gpu: str, need: Need, free: int, neighbours: Sequence[Entry], gifts: Sequence[_Gift]
) -> int:
    """The bytes to ask for on one GPU."""
    unclaimed = free - sum(one.headroom.get(gpu, 0) for one in neighbours)
    if need.wanted - unclaimed <= _total(gifts, gpu):
        return need.wanted - unclaimed
    # It will have to do with less anyway, so a context is asked for only if it is indispensable.
    without_contexts = _total([one for one in gifts if one.offer.depth < Depth.NO_CONTEXT], gpu)
    return max(without_contexts, min(need.least - unclaimed, _total(gifts, gpu)))


def _gifts(neighbours: Iterable[Entry]) -> list[_Gift]:
    return [_Gift(one, offer) for one in neighbours for offer in one.offers]


def _total(gifts: Iterable[_Gift], gpu: str) -> int:
    return sum(gift.on(gpu) for gift in gifts)
