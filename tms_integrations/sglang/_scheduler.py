"""Makes the scheduler's release and resume all-or-nothing, over tags and ranks.

SGLang pauses or resumes one tag after another, and any exception ends the server. So the plugin
pauses after SGLang's release handler has run, and resumes before its resume handler runs. The
ranks then agree on the outcome, and a failure is undone and reported to the caller.
"""

import functools
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sglang.srt.constants import GPU_MEMORY_ALL_TYPES
from sglang.srt.distributed.communication_op import (
    control_request_all_gather_object,
    control_request_barrier,
)
from sglang.srt.managers.io_struct import (
    ReleaseMemoryOccupationReqOutput,
    ResumeMemoryOccupationReqInput,
    ResumeMemoryOccupationReqOutput,
    UpdateWeightsFromTensorReqOutput,
)
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.checkpoint_manager import SchedulerCheckpointManager
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.runtime_context import get_parallel, is_control_broadcast_local

from tms_integrations import settings
from tms_integrations._engines.plugin.patching import wrap
from tms_integrations.errors import OutOfMemoryError
from tms_integrations.sglang import DISCARD_PARAMETERS, _failures
from tms_integrations.sglang._adapter import Adapter

_Handler = Callable[..., Any]


def install(adapter: Adapter, logger: logging.Logger) -> None:
    """Patch every target, or raise AttributeError and patch none."""
    hooks = _Hooks(adapter, logger)
    targets: list[tuple[type, str, _Handler]] = [
        (SchedulerWeightUpdaterManager, "__post_init__", hooks.started),
        (SchedulerWeightUpdaterManager, "release_memory_occupation", hooks.release),
        (SchedulerWeightUpdaterManager, "resume_memory_occupation", hooks.resume),
        (SchedulerWeightUpdaterManager, "update_weights_from_tensor", hooks.update_weights),
        (SchedulerCheckpointManager, "__init__", _raise_failures_in_checkpoints),
        (Scheduler, "get_internal_state", hooks.internal_state),
    ]
    for owner, name, _ in targets:
        getattr(owner, name)
    for target in targets:
        wrap(*target)


class _Hooks:
    def __init__(self, adapter: Adapter, logger: logging.Logger) -> None:
        self._adapter = adapter
        self._logger = logger

    def started(self, original: _Handler, updater: Any) -> None:
        """The updater is made after every model has loaded and every graph is captured."""
        original(updater)
        self._adapter.ready()

    def release(self, original: _Handler, updater: Any, request: Any) -> Any:
        with self._adapter.collecting_pauses() as tags:
            reply = original(updater, request)
        overwritten = set()
        if DISCARD_PARAMETERS in (request.tags or ()):
            parameters = updater.tp_worker.model_runner.model.parameters()
            overwritten = {parameter.untyped_storage().data_ptr() for parameter in parameters}
        for group in self._in_safe_order(tags):
            if failure := _on_all_ranks(
                functools.partial(self._adapter.release, group, overwritten)
            ):
                undone = updater.resume_memory_occupation(ResumeMemoryOccupationReqInput(tags=tags))
                state = "is released in part; resume it" if undone.rid else "was not released"
                return ReleaseMemoryOccupationReqOutput(
                    success=False, message=f"Memory {state}. {failure}"
                )
        return reply

    def _in_safe_order(self, tags: list[str]) -> list[list[str]]:
        """No rank drops contents before every rank has made its backups, which can fail."""
        alone = get_parallel().tp_size == 1
        first = [tag for tag in tags if alone or tag in self._adapter.kept]
        return [group for group in (first, [tag for tag in tags if tag not in first]) if group]

    def resume(self, original: _Handler, updater: Any, request: Any) -> Any:
        tags = sorted(updater.offload_tags.intersection(request.tags or GPU_MEMORY_ALL_TYPES))
        resumed: list[str] = []
        if tags and (failure := _on_all_ranks(lambda: resumed.extend(self._resume(tags)))):
            # If this fails too, it is logged, and the next resume has less to do.
            with suppress(Exception):
                self._adapter.release(resumed)
            if not _failure_can_be_answered():
                raise RuntimeError(failure)
            return _failures.attach(ResumeMemoryOccupationReqOutput(), failure)
        return original(updater, request)

    def _resume(self, tags: list[str]) -> list[str]:
        if _failure_can_be_answered():
            return self._adapter.memory.resume(tags)
        while True:
            with suppress(OutOfMemoryError):
                return self._adapter.memory.resume(tags, max(1.0, settings.RESUME_TIMEOUT.get()))
            self._logger.error("tms-integrations goes on waiting for GPU memory")

    def update_weights(self, original: _Handler, updater: Any, request: Any) -> Any:
        """Answer a tensor that cannot be loaded, which SGLang does only on its other routes."""
        if not _failure_can_be_answered():
            return original(updater, request)
        try:
            reply = original(updater, request)
        except Exception as error:
            # Only the text is kept: the traceback holds views of the sender's GPU memory.
            message = _failures.describe(error)
            reply = UpdateWeightsFromTensorReqOutput(success=False, message=message)
            self._logger.error("The weight update failed: %s", message)
            control_request_barrier()  # The handler ends with one, where the other ranks wait.
        failure = _first_of_all_ranks(None if reply.success else reply.message)
        if failure is None:
            return reply
        return UpdateWeightsFromTensorReqOutput(success=False, message=failure)

    def internal_state(self, original: _Handler, scheduler: Any, request: Any) -> Any:
        reply = original(scheduler, request)
        reply.internal_state["memory_saver"] = self._adapter.memory.report()
        return reply


def _raise_failures_in_checkpoints(
    original: _Handler, manager: Any, *, resume_memory_occupation: _Handler, **others: Any
) -> None:
    """The checkpoint manager ignores a resume's reply, and handles exceptions well."""

    def resume(request: Any) -> Any:
        return _failures.check(resume_memory_occupation(request))

    original(manager, resume_memory_occupation=resume, **others)


def _failure_can_be_answered() -> bool:
    """False where ranks that compute together answer apart, so that one could serve alone."""
    return bool(get_parallel().pp_size == 1 and not is_control_broadcast_local())


def _on_all_ranks(work: Callable[[], object]) -> str | None:
    """Run `work`. Returns None if it worked on every rank, or else the first failure."""
    try:
        work()
    except Exception as error:
        return _first_of_all_ranks(_failures.describe(error))
    return _first_of_all_ranks(None)


def _first_of_all_ranks(failure: str | None) -> str | None:
    failures = control_request_all_gather_object(failure)
    return next((text for text in failures if text is not None), None)
