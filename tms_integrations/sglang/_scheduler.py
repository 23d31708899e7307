"""Makes the scheduler's release and resume all-or-nothing, over tags and ranks.

SGLang pauses or resumes one tag after another, and any exception ends the server. So the plugin
pauses after SGLang's release handler has run, and resumes before its resume handler runs. The
ranks agree on the outcome, and a failure is undone and reported to the caller.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sglang.srt.constants import GPU_MEMORY_ALL_TYPES
from sglang.srt.managers import io_struct

from tms_integrations import settings
from tms_integrations._engines.plugin.memory import WEIGHTS, Release
from tms_integrations._engines.plugin.weights import WeightState
from tms_integrations.errors import OutOfMemoryError
from tms_integrations.sglang import DISCARD_PARAMETERS, _failures
from tms_integrations.sglang._adapter import Adapter, backups_of
from tms_integrations.sglang._models import SchedulerModels
from tms_integrations.sglang._ranks import Ranks
from tms_integrations.sglang._updates import UpdateHooks

_Handler = Callable[..., Any]


class Hooks:
    """The hooks of `_targets.WHEN_ENABLED`."""

    def __init__(self, adapter: Adapter, logger: logging.Logger) -> None:
        self._adapter = adapter
        self._logger = logger
        self.ranks = Ranks()
        self.updates = UpdateHooks(adapter, self.ranks, logger)

    def started(self, original: _Handler, updater: Any) -> None:
        """The updater is made after every model has loaded and every graph is captured."""
        original(updater)
        memory = self._adapter.memory
        memory.weights = WeightState(SchedulerModels(updater), self._logger)
        memory.ready(backups_of(sorted(self._adapter.kept)), prepare_by_default=True)

    def release(self, original: _Handler, updater: Any, request: Any) -> Any:
        with self._adapter.collecting_pauses() as tags:
            reply = original(updater, request)
        refusal = self.ranks.first(None if reply.success else reply.message)
        if refusal:
            self._undo_release(updater, tags)  # Another pipeline stage may be the one that refused.
            return io_struct.ReleaseMemoryOccupationReqOutput(success=False, message=refusal)

        memory = self._adapter.memory
        release = self._plan(updater, tags, discard=DISCARD_PARAMETERS in (request.tags or ()))
        failure, state = None, "was not released"
        if self.ranks.are_several():
            failure = self.ranks.first_failure(lambda: memory.reserve(release))
        if failure is None:
            failure = self.ranks.first_failure(lambda: memory.release(release))
            if self.ranks.are_several() and release.dropped:
                state += ", but some ranks may have dropped their parameters"
        if failure is None:
            return reply
        if not self._undo_release(updater, tags):
            state = "is released in part; resume it"
        return io_struct.ReleaseMemoryOccupationReqOutput(
            success=False, message=f"Memory {state}. {failure}"
        )

    def _plan(self, updater: Any, tags: list[str], discard: bool) -> Release:
        backups, models = backups_of(tags), SchedulerModels(updater)
        if WEIGHTS in tags and discard:
            return Release(backups | {WEIGHTS: settings.BACKUP.get()}, models.replaceable())
        if WEIGHTS in tags and not self._adapter.keeps_target:
            drafts_too = WEIGHTS not in self._adapter.kept
            return Release(backups, models.all_parameters(with_drafts=drafts_too))
        return Release(backups)

    def _undo_release(self, updater: Any, tags: list[str]) -> bool:
        # SGLang ignores a tag that it does not know, and takes an empty list for all tags.
        request = io_struct.ResumeMemoryOccupationReqInput(tags=tags or ["nothing"])
        return _failures.carried_by(updater.resume_memory_occupation(request)) is None

    def resume(self, original: _Handler, updater: Any, request: Any) -> Any:
        tags = sorted(updater.offload_tags.intersection(request.tags or GPU_MEMORY_ALL_TYPES))
        resumed: list[str] = []
        failure = self.ranks.first_failure(lambda: resumed.extend(self._resume(tags)))
        if failure is None:
            return original(updater, request)
        # If this fails too, it is logged, and the next resume has less to do.
        with suppress(Exception):
            self._adapter.memory.undo_resume(resumed)
        if not self.ranks.all_take_part():
            raise failure.as_error()
        return _failures.attach(io_struct.ResumeMemoryOccupationReqOutput(), failure)

    def _resume(self, tags: list[str]) -> list[str]:
        if self.ranks.all_take_part():
            return self._adapter.memory.resume(tags)
        # The other ranks would go on without this one, so it cannot give up.
        while True:
            with suppress(OutOfMemoryError):
                return self._adapter.memory.resume(tags, max(1.0, settings.RESUME_TIMEOUT.get()))
            self._logger.error("tms-integrations goes on waiting for GPU memory")

    def internal_state(self, original: _Handler, scheduler: Any, request: Any) -> Any:
        reply = original(scheduler, request)
        report = self._adapter.memory.report(quick=True)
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
