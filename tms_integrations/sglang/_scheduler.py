"""Makes the scheduler's release and resume all-or-nothing, over tags and ranks.

SGLang pauses or resumes one tag after another, and any exception ends the server. So the plugin
pauses after SGLang's release handler has run, and resumes before its resume handler runs. The
ranks agree on the outcome, and a failure is undone and reported to the caller.
"""

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from sglang.srt.constants import GPU_MEMORY_ALL_TYPES
from sglang.srt.managers import io_struct

from tms_integrations import settings
from tms_integrations._engines.plugin.failures import Failure
from tms_integrations._engines.plugin.memory import WEIGHTS, Release
from tms_integrations._engines.plugin.weights import WeightState
from tms_integrations.errors import OutOfMemoryError
from tms_integrations.sglang import DISCARD_PARAMETERS, _failures
from tms_integrations.sglang._adapter import Adapter, backups_of
from tms_integrations.sglang._commands import KEEP_PARAMETERS
from tms_integrations.sglang._models import SchedulerModels
from tms_integrations.sglang._ranks import Ranks
from tms_integrations.sglang._releases import Features
from tms_integrations.sglang._rollout import Commands
from tms_integrations.sglang._updates import UpdateHooks

_Handler = Callable[..., Any]
_NO_TAG = "nothing"  # SGLang takes an empty list for all tags.


class Hooks:
    """The hooks of `_targets.when_enabled`."""

    _models: SchedulerModels  # set once the scheduler has started

    def __init__(self, adapter: Adapter, features: Features, logger: logging.Logger) -> None:
        self._adapter = adapter
        self._features = features
        self._logger = logger
        self._drafts: list[Any] = []
        self.idle_report: Callable[[], dict[str, Any]] = dict
        self.ranks = Ranks()
        if features.has_safe_control:
            from tms_integrations.sglang._stages import StagedRanks

            self.ranks = StagedRanks()
        self.updates = UpdateHooks(adapter, self.ranks, features, logger)
        self.commands = Commands(adapter, self.ranks, features, logger)

    def model_loading(self, original: _Handler, runner: Any) -> Any:
        """Before SGLang had sessions, each kind of speculation kept its drafts in its own way."""
        if runner.is_draft_worker:
            self._drafts.append(runner)
        return original(runner)

    def started(self, original: _Handler, scheduler: Any) -> None:
        """The dispatcher is made after every model has loaded and every graph is captured."""
        original(scheduler)
        updater = self._features.updater(scheduler)
        if self._features.has_sessions and updater.draft_worker:
            self._drafts = [runner for _, runner in updater.draft_worker.weight_update_runners()]
        self.ranks.scheduler = scheduler
        self._models = SchedulerModels(updater, self._drafts)
        self._adapter.dp_rank = self._features.dp_rank(scheduler) or 0
        memory = self._adapter.memory
        memory.weights = WeightState(self._models, self._logger)
        memory.ready(backups_of(sorted(self._adapter.kept)), prepare_by_default=True)

    def release(self, original: _Handler, updater: Any, request: Any) -> Any:
        if refusal := self._refusal_if_shared(request):
            return io_struct.ReleaseMemoryOccupationReqOutput(success=False, message=refusal)
        with self._adapter.collecting_pauses() as tags:
            reply = original(updater, request)
        if refusal := self.ranks.first(None if reply.success else reply.message):
            self._undo_release(updater, tags)  # Another pipeline stage may be the one that refused.
        else:
            refusal = self._pause(updater, request, tags)
        return type(reply)(success=False, message=refusal) if refusal else reply

    def guarded_release(self, original: _Handler, updater: Any, request: Any) -> Any:
        """For a handler that raises if it is busy, and whose reply has no field for a failure."""
        # With an unknown tag, the handler only checks that it is idle.
        busy = self.ranks.first_failure(lambda: original(updater, type(request)(tags=[_NO_TAG])))
        updater.offload_tags.discard(_NO_TAG)
        refusal = f"Memory was not released. {busy}" if busy else self._refusal_if_shared(request)
        asked = request.tags or GPU_MEMORY_ALL_TYPES
        active = sorted(set(GPU_MEMORY_ALL_TYPES).intersection(asked) - updater.offload_tags)
        if active and not refusal:
            with self._adapter.collecting_pauses() as tags:
                original(updater, type(request)(tags=active))
            refusal = self._pause(updater, request, tags)
        reply = io_struct.ReleaseMemoryOccupationReqOutput()
        return self.failed(reply, Failure("MemorySaverError", refusal)) if refusal else reply

    def _refusal_if_shared(self, request: Any) -> str | None:
        if WEIGHTS not in (request.tags or GPU_MEMORY_ALL_TYPES):
            return None
        state = self._adapter.memory.require_weights()
        failure = self.ranks.first_failure(lambda: state.require_unshared("release"))
        return f"Memory was not released. {failure}" if failure else None

    def _pause(self, updater: Any, request: Any, tags: list[str]) -> str | None:
        """Pause the tags that SGLang's handler has collected, or undo it and say why."""
        memory = self._adapter.memory
        release = self._plan(tags, asked=request.tags or ())
        failure, state = None, "was not released"
        if self.ranks.are_several():
            failure = self.ranks.first_failure(lambda: memory.reserve(release))
        if failure is None:
            failure = self.ranks.first_failure(lambda: memory.release(release))
            if self.ranks.are_several() and release.dropped:
                state += ", but some ranks may have dropped their parameters"
        if failure is None:
            return None
        if not self._undo_release(updater, tags):
            state = "is released in part; resume it"
        return f"Memory {state}. {failure}"

    def _plan(self, tags: list[str], asked: Collection[str]) -> Release:
        backups, models = backups_of(tags), self._models
        if WEIGHTS in tags and KEEP_PARAMETERS in asked:
            return Release(backups | {WEIGHTS: settings.BACKUP.get()})
        if WEIGHTS in tags and DISCARD_PARAMETERS in asked:
            return Release(backups | {WEIGHTS: settings.BACKUP.get()}, models.replaceable())
        if WEIGHTS in tags and not self._adapter.keeps_target:
            drafts_too = WEIGHTS not in self._adapter.kept
            return Release(backups, models.all_parameters(with_drafts=drafts_too))
        return Release(backups)

    def _undo_release(self, updater: Any, tags: list[str]) -> bool:
        request = io_struct.ResumeMemoryOccupationReqInput(tags=tags or [_NO_TAG])
        return _failures.carried_by(updater.resume_memory_occupation(request)) is None

    def resume(self, original: _Handler, updater: Any, request: Any) -> Any:
        tags = sorted(updater.offload_tags.intersection(request.tags or GPU_MEMORY_ALL_TYPES))
        reply = io_struct.ResumeMemoryOccupationReqOutput()
        if failure := self.resume_on_all_ranks(tags):
            return self.failed(reply, failure)
        return original(updater, type(request)(tags=tags)) if tags else reply

    def resume_on_all_ranks(self, tags: list[str], timeout: float | None = None) -> Failure | None:
        """Only the memory. SGLang's handler has to follow."""
        resumed: list[str] = []
        failure = self.ranks.first_failure(lambda: resumed.extend(self._resume(tags, timeout)))
        if failure is not None:
            # If this fails too, it is logged, and the next resume has less to do.
            with suppress(Exception):
                self._adapter.memory.undo_resume(resumed)
        return failure

    def failed(self, reply: Any, failure: Failure) -> Any:
        if not self.ranks.all_take_part():
            raise failure.as_error()  # This ends the server, so that no rank serves alone.
        return _failures.attach(reply, failure)

    def _resume(self, tags: list[str], timeout: float | None) -> list[str]:
        if self.ranks.all_take_part():
            return self._adapter.memory.resume(tags, timeout)
        # The other ranks would go on without this one, so it cannot give up.
        while True:
            with suppress(OutOfMemoryError):
                return self._adapter.memory.resume(tags, max(1.0, settings.RESUME_TIMEOUT.get()))
            self._logger.error("tms-integrations goes on waiting for GPU memory")

    def internal_state(self, original: _Handler, scheduler: Any, request: Any) -> Any:
        reply = original(scheduler, request)
        report = self._adapter.memory.report(quick=True) | self.commands.report()
        report |= self.idle_report()
        reply.internal_state["memory_saver"] = report | {"ranks": self.ranks.gather(report)}
        return reply

    def run_batch(self, original: _Handler, *args: Any, **kwargs: Any) -> Any:
        self._adapter.memory.before_forward()
        return original(*args, **kwargs)

    def send_reply(self, original: _Handler, scheduler: Any, reply: Any, request: Any) -> None:
        """SGLang's Rust front end takes any reply to a resume for a success."""
        if scheduler.rust_server is not None and (failure := _failures.carried_by(reply)):
            scheduler.rust_server.server.push_error(request.rid, str(failure))
        else:
            original(scheduler, reply, request)

    def checkpoints_started(
        self, original: _Handler, manager: Any, *, resume_memory_occupation: _Handler, **others: Any
    ) -> None:
        """The checkpoint manager ignores a resume's reply, so it gets the failure raised."""

        def resume(request: Any) -> Any:
            return _failures.check(resume_memory_occupation(request))

        original(manager, resume_memory_occupation=resume, **others)
