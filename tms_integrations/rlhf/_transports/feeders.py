"""Decides which rank of the trainer fills the bucket of each rank of an engine: its feeder."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from tms_integrations.rlhf._crew import Crew
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._replica import Replica

T = TypeVar("T")
Q = TypeVar("Q")


class _Member(NamedTuple):
    """What one rank of the trainer tells the others."""

    gpu: str | None
    options: Options
    engines: list[Sequence[str | None]]  # the GPU of each rank of each replica that it drives


class Feeders:
    """An engine's rank is fed from its own GPU if a rank of the crew is there.

    Otherwise it is fed by the rank that drives the engine. Making this is a call of the whole crew.
    """

    def __init__(
        self, replicas: Sequence[Replica], crew: Crew, gpu: str | None, options: Options
    ) -> None:
        engines: list[Sequence[str | None]] = [
            one.traits.gpus or [None] * one.traits.ranks for one in replicas
        ]
        members = crew.share(_Member(gpu, options, engines))
        # A rank that drives no engine fills buckets as the first that drives one does.
        first = next((one.options for one in members.values() if one.engines), options)
        members = {
            rank: one if one.engines else one._replace(options=first)
            for rank, one in members.items()
        }
        plans = {rank: _plan(rank, members) for rank in members if members[rank].engines}
        self._crew = crew
        self.options = members[crew.rank].options
        self.of = dict(zip(replicas, plans.get(crew.rank, []), strict=True))
        self.gpus = {one.gpu for one in members.values()}
        self._drivers = [
            rank for rank, plan in plans.items() if any(crew.rank in ranks for ranks in plan)
        ]
        self._ranks = sorted({rank for ranks in self.of.values() for rank in ranks})
        self.has_partners = bool({*self._drivers, *self._ranks} - {crew.rank})

    def ask(
        self, questions: Mapping[Replica, Q], answer: Callable[[Q], T]
    ) -> dict[Replica, list[T]]:
        """Put each replica's question to the feeder of each of its ranks, and answer as a feeder.

        A rank and its partners have to call this together, even with no question.
        """
        lists = {
            rank: [questions[one] for one in questions for each in self.of[one] if each == rank]
            for rank in self._ranks
        }
        replies = self._crew.ask(lists, self._drivers, lambda asked: list(map(answer, asked)))
        return {one: [replies[rank].pop(0) for rank in self.of[one]] for one in questions}


def _plan(driver: int, members: Mapping[int, _Member]) -> list[tuple[int, ...]]:
    """The feeder of each rank of each of the driver's replicas."""
    wanted = members[driver].options
    on_gpu = collections.defaultdict[str | None, list[int]](list)
    for rank in sorted(members, key=lambda rank: rank != driver):
        gpu, options, _ = members[rank]
        if gpu and (options.bucket_bytes, options.dtype) == (wanted.bucket_bytes, wanted.dtype):
            on_gpu[gpu].append(rank)

    def feeder(gpus: Sequence[str | None], index: int) -> int:
        # Where ranks share a GPU, they pair off.
        ranks = on_gpu[gpus[index]] or [driver]
        return ranks[gpus[:index].count(gpus[index]) % len(ranks)]

    return [tuple(feeder(gpus, i) for i in range(len(gpus))) for gpus in members[driver].engines]
