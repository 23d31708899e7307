"""The phases of `Rollout.step`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from tms_integrations import settings
from tms_integrations._engines.client.protocol import TAGS
from tms_integrations._offload import TrainerState
from tms_integrations.rlhf import _sharding, _sources
from tms_integrations.rlhf._fleet import Failures, Fleet
from tms_integrations.rlhf._replica import Replica, on_each
from tms_integrations.rlhf._sources import Weights
from tms_integrations.rlhf._timing import StepTimes


class Step:
    def __init__(
        self,
        fleet: Fleet,
        weights: Weights | None,
        keep_weights: bool,
        trainer: TrainerState | None,
        times: StepTimes,
    ) -> None:
        self._fleet, self._weights = fleet, weights
        self._keep_weights: bool | None = keep_weights
        self._trainer, self._timing = trainer, times._timing
        self._crew = _sharding.crew_of_step(weights, trainer, bool(fleet.replicas))

    @contextlib.contextmanager
    def around_block(self) -> Iterator[None]:
        with self._fleet.together(self._crew):
            self._try_transports()
            with self._timing("release engines") as phase:
                self._fleet.release(lambda one: one.tags_of_step, self._keep_weights)
                phase.bytes = self._fleet.size_bytes
                self._crew.meet()  # Another rank may drive the engine on this rank's GPU.
            with self._fleet.noting_states():
                self._resume_trainer()
                with self._timing("train"):
                    yield
                    self._crew.meet()
            with self._fleet.lock:
                with self._pausing_trainer() as pause_early:
                    failures = self._push(pause_early)
                with self._timing("resume engines") as phase:
                    self._crew.meet()  # An engine needs the room that every rank has now made.
                    phase.bytes = self._fleet.size_bytes
                    self._fleet.resume("step", TAGS, failures)

    @property
    def _trains_only_an_adapter(self) -> bool:
        """An adapter's small tensors take longer to guard for a background copy than to copy."""
        replicas = self._fleet.replicas
        return bool(replicas) and all(one.shared for one in replicas)

    def _try_transports(self) -> None:
        """Refuse a step that could not end, before any rank has released anything."""
        fleet, keep = self._fleet, self._keep_weights
        failures: Failures = {}
        with fleet.lock:
            fleet.check("step", lambda one: one.check_can_release(one.tags_of_step, keep))
            known = self._weights is not None and not _sources.is_function(self._weights)
            if known and fleet.adapted_model("step", self._weights, self._crew, failures):
                # An adapter needs its base back, and None keeps it wherever that is possible.
                self._keep_weights = keep or None
                fleet.report("step", failures)
            else:
                self._try_whole_push([one for one in fleet.replicas if not one.shared], failures)
        self._crew.meet()

    def _try_whole_push(self, replicas: Sequence[Replica], failures: Failures) -> None:
        fleet, routes = self._fleet, self._fleet.pusher.routes
        must_push = self._weights is not None or not self._keep_weights
        if must_push:
            fleet.raise_for("step", on_each(replicas, routes.check))
        routes.choose(replicas, self._crew, failures)
        if must_push:
            fleet.report("step", failures)

    def _resume_trainer(self) -> None:
        if self._trainer is not None:
            with self._timing("resume trainer") as phase:
                # Ranks that are no crew have not waited for each other's engines.
                timeout = settings.RESUME_TIMEOUT.get()
                self._trainer.resume(timeout=timeout, late=not self._trains_only_an_adapter)
                phase.bytes = self._trainer.size_bytes
                self._crew.meet()

    def _push(self, pause_early: Callable[[], None] | None) -> Failures:
        with self._timing("push") as phase:
            failures = self._fleet.refresh()
            if self._weights is not None:
                with self._fleet.pushing("step", self._weights, pause_early) as push:
                    failures = push(failures)
                phase.bytes = self._fleet.last_push_bytes
        return failures

    @contextlib.contextmanager
    def _pausing_trainer(self) -> Iterator[Callable[[], None] | None]:
        """The optimizer's state leaves during the block, and the model after it, come what may.

        With shared weights, it yields a function that sends both out while the engines load the
        adapter.
        """
        trainer = self._trainer
        if trainer is None:
            yield None
            return
        with self._fleet.noting_states():
            with self._timing("pause optimizer"):
                if shared := self._trains_only_an_adapter:
                    trainer.start_freeing_cache()
                else:
                    trainer.start_optimizer_pause()
            try:
                yield trainer.start_pause if shared else None
            finally:
                with self._timing("pause trainer") as phase:
                    trainer.pause()
                    phase.bytes = trainer.size_bytes
