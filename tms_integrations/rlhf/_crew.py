"""The ranks of a sharded trainer, which step and push together.

They talk through the store of torch's default process group. That needs no GPU memory and no new
port, and unlike a collective it lets one rank say that it has failed, wherever the others wait.
"""

import collections
import contextlib
import os
import pickle
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

from tms_integrations._base.log import logger
from tms_integrations._torch.distributed import default_store
from tms_integrations.rlhf._state import RolloutError

T = TypeVar("T")
Q = TypeVar("Q")

_SHORTEST_NAP, _LONGEST_NAP = 5e-5, 0.02


class CrewError(RolloutError):
    """Another rank of the trainer has failed, or did not come."""


class _Block:
    """One `together` block. Its keys are its own, so a failure leaves nothing for the next."""

    def __init__(self, name: str, timeout: float) -> None:
        self.name, self.timeout, self.failure = name, timeout, f"{name}/failure"
        self._counts = collections.Counter[str]()

    def next_key(self, topic: str) -> str:
        self._counts[topic] += 1
        return f"{self.name}/{topic}-{self._counts[topic]}"


class Crew:
    """All ranks make the same calls in the same order. A crew of one rank never uses the store."""

    def __init__(self, ranks: tuple[int, ...] = (0,), rank: int = 0) -> None:
        self.ranks, self.rank, self.alone = ranks, rank, len(ranks) == 1
        # torchrun may keep its store when it restarts the ranks.
        name = f"tms-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}-{hash(ranks)}"
        self._root = _Block(name, 0)
        self._blocks: list[_Block] = []
        self._used_keys: list[str] = []
        self._roll_calls = 0
        self._all_come = False

    def roll_call(self, seconds: float) -> bool:
        """Whether all ranks make this call. The answer is the same on every rank that does.

        Only the first call waits. A rank that is too late for it counts from the second on.
        """
        self._roll_calls += 1
        if self._roll_calls <= 2 and not self._all_come:
            store, key = default_store(), f"{self._root.name}/roll-call"
            first, verdict = self._roll_calls == 1, f"{key}-{self._roll_calls}"
            deadline = time.monotonic() + seconds * first
            complete = store.add(key, int(first)) == len(self.ranks)
            while not (complete or store.check([verdict]) or time.monotonic() >= deadline):
                time.sleep(_LONGEST_NAP)
            self._all_come = store.compare_set(verdict, "", "all" if complete else "some") == b"all"
            if first and not self._all_come:
                logger.warning(
                    "not every rank of the sharded trainer called step() in time, so the ranks "
                    "meet only at the push"
                )
        return self._all_come

    @contextlib.contextmanager
    def together(self, timeout: float) -> Iterator[None]:
        """If the block raises on one rank, the others get a CrewError when they next wait.

        They wait for each other at its end, and never longer than `timeout` plus the process
        group's own timeout.
        """
        if self.alone:
            yield
            return
        self._blocks.append(_Block([self._root, *self._blocks][-1].next_key("block"), timeout))
        try:
            yield
            self.meet()
            if len(self._blocks) == 1 and 0 in self.ranks:
                # Rank 0 often holds the store, so it must not exit while another still reads.
                if self.rank:
                    self._send(0, None)
                else:
                    for rank in self.ranks[1:]:
                        self._receive(rank)
        except BaseException as error:
            self.give_up(error)
            raise
        finally:
            self._blocks.pop()

    def give_up(self, error: BaseException) -> None:
        """Tell the others that the innermost block has failed. This does not wait."""
        own = f"rank {self.rank} of the trainer failed with {type(error).__name__}: {error}"
        with contextlib.suppress(RuntimeError, ValueError):  # The store may be gone.
            text = str(error) if isinstance(error, CrewError) else own
            default_store().compare_set(self._blocks[-1].failure, "", text)

    def meet(self) -> None:
        """Wait until all ranks have got here."""
        if self.alone:
            return
        self._raise_if_one_failed()
        store, key = default_store(), self._blocks[-1].next_key("meeting")
        stale, self._used_keys = self._used_keys, []
        if store.add(f"{key}/count", 1) == len(self.ranks):
            store.set(key, "")
            self._used_keys += [key, f"{key}/count"]
        self._wait_for(key)
        for old in stale:  # Every rank has finished with these by now.
            store.delete_key(old)

    def share(self, value: T) -> dict[int, T]:
        """Every rank's value."""
        if self.alone:
            return {self.rank: value}
        store, key = default_store(), self._blocks[-1].next_key("values")
        store.set(f"{key}/{self.rank}", pickle.dumps(value))
        self.meet()
        self._used_keys.append(f"{key}/{self.rank}")
        values = store.multi_get([f"{key}/{rank}" for rank in self.ranks])
        return dict(zip(self.ranks, map(pickle.loads, values), strict=True))

    def ask(
        self, questions: Mapping[int, Q], askers: Collection[int], answer: Callable[[Q], T]
    ) -> dict[int, T]:
        """Have each rank in `questions` answer its own, and answer those of `askers` meanwhile.

        Only those ranks take part. A rank that has a question for itself answers it directly.
        """
        others = [rank for rank in questions if rank != self.rank]
        for rank in others:
            self._send(rank, questions[rank])
        for rank in askers:
            if rank != self.rank:
                self._send(rank, answer(self._receive(rank)))
        return {
            rank: self._receive(rank) if rank in others else answer(questions[rank])
            for rank in questions
        }

    def _send(self, rank: int, value: object) -> None:
        key = self._blocks[-1].next_key(f"{self.rank}-to-{rank}")
        default_store().set(key, pickle.dumps(value))

    def _receive(self, rank: int) -> Any:
        store, key = default_store(), self._blocks[-1].next_key(f"{rank}-to-{self.rank}")
        self._wait_for(key)
        value = pickle.loads(store.get(key))
        store.delete_key(key)
        return value

    def _wait_for(self, key: str) -> None:
        store, start = default_store(), time.monotonic()
        patience = self._blocks[-1].timeout + store.timeout.total_seconds()
        while not store.check([key]):
            try:
                self._raise_if_one_failed()
            except CrewError:
                if store.check([key]):  # That rank failed only after it had written the key.
                    return
                raise
            if (waited := time.monotonic() - start) > patience:
                raise CrewError(
                    f"rank {self.rank} of the trainer waited {patience:g} s for the others. With "
                    "sharded weights, every rank of the mesh has to make the same calls of step() "
                    "and update_weights(); a rank that drives no engine uses Rollout(None)"
                )
            time.sleep(min(max(waited / 10, _SHORTEST_NAP), _LONGEST_NAP))

    def _raise_if_one_failed(self) -> None:
        store = default_store()
        for block in reversed(self._blocks):
            if store.check([block.failure]):
                raise CrewError(store.get(block.failure).decode(errors="replace"))


ALONE = Crew()
