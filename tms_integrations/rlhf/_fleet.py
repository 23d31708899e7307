"""Calls to all the replicas of one `Rollout`, and the errors that say how each was left."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Sequence

from tms_integrations._engines.client.protocol import Tag
from tms_integrations.rlhf import _sharding
from tms_integrations.rlhf._crew import Crew, CrewError
from tms_integrations.rlhf._lora import AdaptedModel, AdapterPusher
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._push import Pusher
from tms_integrations.rlhf._replica import Recipients, Replica, on_each
from tms_integrations.rlhf._routes import Routes
from tms_integrations.rlhf._sources import Weights
from tms_integrations.rlhf._state import ReplicaState, RolloutError, note_states, report
from tms_integrations.rlhf._transports import TRANSPORTS

Failures = dict[int, Exception]  # by the index of the replica


class Fleet:
    """Hold `lock` for a sequence of calls that changes the replicas."""

    def __init__(self, replicas: Sequence[Replica], options: Options) -> None:
        self.replicas = replicas
        self.pusher = Pusher(replicas, options, Routes(options, TRANSPORTS))
        self.adapter_pusher = AdapterPusher(replicas, options, self.pusher)
        self.last_push_bytes = 0
        self.lock = threading.RLock()
        self._timeout = options.timeout

    @property
    def states(self) -> tuple[ReplicaState, ...]:
        return tuple(replica.state for replica in self.replicas)

    @property
    def size_bytes(self) -> int | None:
        sizes = [one.size_bytes for one in self.replicas if one.size_bytes is not None]
        return sum(sizes) if sizes else None

    def refresh(self) -> Failures:
        return on_each(self.replicas, Replica.refresh)

    def release(
        self, tags_of: Callable[[Replica], Collection[Tag]], keep_weights: bool | None
    ) -> None:
        def release(replica: Replica) -> None:
            replica.refresh()
            replica.release(tags_of(replica), keep_weights is None or keep_weights)

        action = "release_memory_occupation"
        with self.lock:
            self.check(action, lambda one: one.check_can_release(tags_of(one), keep_weights))
            self.report(action, on_each(self.replicas, release))

    def resume(self, action: str, tags: Collection[Tag], failures: Failures) -> None:
        """Resume the replicas that have not failed yet, and then raise for all that have."""
        ready = [replica for replica in self.replicas if replica.index not in failures]
        self.report(action, failures | on_each(ready, lambda replica: replica.resume(tags)))

    def adapted_model(
        self, action: str, source: object, crew: Crew, failures: Failures
    ) -> AdaptedModel | None:
        """The source as a base and an adapter, or None if the push has to be a whole one.

        It raises if a whole one is needed and an engine's weights are shared.
        """
        found = self.adapter_pusher.plan(source, crew, failures)
        if isinstance(found, AdaptedModel):
            return found
        refusal = f"only an adapter can be pushed to it, but {found}"
        shared = [one for one in Recipients(self.replicas, failures).live if one.shared]
        self.raise_for(action, on_each(shared, lambda one: one.check_unshared(refusal)))
        return None

    @contextlib.contextmanager
    def pushing(
        self, action: str, weights: Weights, when_adapter_is_read: Callable[[], None] | None = None
    ) -> Iterator[Callable[[Failures], Failures]]:
        """Yields the function that pushes. All ranks that hold a shard run the block together."""

        def push(failures: Failures) -> Failures:
            model = self.adapted_model(action, source, crew, failures)
            if model is None:
                live = Recipients(self.replicas, failures).live
                self.raise_for(action, on_each(live, self.pusher.routes.check))
            try:
                if model is None:
                    self.pusher.push(source, crew, failures)
                    self.last_push_bytes = self.pusher.last_bytes
                else:
                    self.last_push_bytes = self.adapter_pusher.push(
                        model, crew, failures, when_adapter_is_read
                    )
                return failures
            except Exception:
                self._refresh_after_failure(self.replicas)
                raise

        with self.noting_states():
            source, crew = _sharding.crew_of_push(weights)
            with self.together(crew):
                yield push

    @contextlib.contextmanager
    def together(self, crew: Crew) -> Iterator[None]:
        try:
            with crew.together(self._timeout):
                yield
        except CrewError as error:
            error.states = self.states
            note_states(error, self.states)
            raise

    def check(self, action: str, check: Callable[[Replica], None]) -> None:
        """Refuse before any replica has changed."""
        self.raise_for(action, on_each(self.replicas, check))

    def report(self, action: str, failures: Failures) -> None:
        """Raise for `failures`, with the states that the engines have now."""
        if failures:
            self._refresh_after_failure([self.replicas[index] for index in failures])
            self.raise_for(action, failures)

    def raise_for(self, action: str, failures: Failures) -> None:
        report(action, failures, [replica.name for replica in self.replicas], self.states)

    @contextlib.contextmanager
    def noting_states(self) -> Iterator[None]:
        try:
            yield
        except RolloutError:
            raise
        except BaseException as error:
            note_states(error, self.states)
            raise

    def _refresh_after_failure(self, replicas: Sequence[Replica]) -> None:
        on_each([each for each in replicas if each.answers], Replica.refresh_after_failure)
