"""Follows SGLang's weight updates, and turns a failure on any rank into the reply."""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.distributed.communication_op import (
    control_request_all_gather_object,
    control_request_barrier,
)
from sglang.srt.managers import io_struct

from tms_integrations._engines.plugin.failures import Failure, attempt
from tms_integrations._engines.plugin.weights import WeightState
from tms_integrations.sglang import _commands
from tms_integrations.sglang._adapter import Adapter
from tms_integrations.sglang._ranks import Ranks

_Handler = Callable[..., Any]


class UpdateHooks:
    def __init__(self, adapter: Adapter, ranks: Ranks, logger: logging.Logger) -> None:
        self._adapter = adapter
        self._ranks = ranks
        self._logger = logger

    @property
    def _state(self) -> WeightState:
        return self._adapter.memory.require_weights()

    def command(self, original: _Handler, scheduler: Any, request: Any) -> Any:
        """Runs what `Rollout` says about its push, and leaves any other request to SGLang."""
        values = request.server_args
        if not any(command in values for command in _commands.ALL):
            return original(scheduler, request)
        failure = self._ranks.first_failure(lambda: self._run(values, scheduler.weight_updater))
        if failure:
            self._logger.error("tms-integrations could not follow a push: %s", failure)
        return io_struct.SetInternalStateReqOutput(updated=failure is None)

    def _run(self, values: dict[str, Any], updater: Any) -> None:
        if _commands.COMMIT_PUSH in values:
            self._state.commit_push(int(values[_commands.COMMIT_PUSH]))
        else:
            if updater._session is not None and self._state.resident:
                self._state.load_failed()  # Whoever opened it did not get to the end.
                updater.end_weight_update(io_struct.EndWeightUpdateReqInput())
            self._state.abandon_push()
        if _commands.BEGIN_PUSH in values:
            self._state.begin_push()
        else:
            self._adapter.memory.publish()

    def begin(self, original: _Handler, updater: Any, request: Any) -> Any:
        if updater._session is not None:
            return original(updater, request)  # It refuses.
        reply = self._agreed(
            lambda: original(updater, request),
            io_struct.BeginWeightUpdateReqOutput,
            on_exception=lambda _: control_request_barrier(),
        )
        if reply.success:
            self._state.update_started()
        elif self._ranks.first(updater._session):
            updater._session = None
            self._state.update_finished(reply.message)
        return reply

    def load_tensors(self, original: _Handler, updater: Any, request: Any) -> Any:
        def agreed(updater: Any, request: Any) -> Any:
            return self._agreed(
                lambda: original(updater, request),
                io_struct.UpdateWeightsFromTensorReqOutput,
                on_exception=lambda _: control_request_barrier(),
            )

        return self.load(agreed, updater, request)

    def load(self, original: _Handler, updater: Any, request: Any) -> Any:
        reply = original(updater, request)
        if not reply.success:
            self._state.load_failed()
        return reply

    def end(self, original: _Handler, updater: Any, request: Any) -> Any:
        if updater._session is None:
            return original(updater, request)  # It refuses.
        self._state.before_finish()
        reply = self._agreed(
            lambda: original(updater, request),
            io_struct.EndWeightUpdateReqOutput,
            on_exception=control_request_all_gather_object,
        )
        updater._session = None
        return self._finished(reply)

    def replace(self, original: _Handler, updater: Any, request: Any) -> Any:
        """For the updates that need no session."""
        self._state.update_started(finishes_after_load=True)
        return self._finished(original(updater, request))

    def replace_from_disk(self, original: _Handler, updater: Any, request: Any) -> Any:
        def agreed(updater: Any, request: Any) -> Any:
            draft_worker = updater.draft_worker
            if self._state.in_push:
                updater.draft_worker = None  # or SGLang would load the folder into the draft too
            try:
                return self._agreed(
                    lambda: original(updater, request), io_struct.UpdateWeightFromDiskReqOutput
                )
            finally:
                updater.draft_worker = draft_worker

        return self.replace(agreed, updater, request)

    def _finished(self, reply: Any) -> Any:
        was_push = self._state.in_push
        self._state.update_finished(None if reply.success else reply.message)
        if not was_push:
            self._adapter.memory.publish()
        elif reply.success:
            reply.message = _commands.encode_reports(self._ranks.gather(self._state.report()))
        return reply

    def _agreed(
        self,
        handle: Callable[[], Any],
        reply_type: _Handler,
        on_exception: Callable[[str], object] = lambda _: None,
    ) -> Any:
        """The handler's reply, or the first failure of any rank.

        `on_exception` joins the collective at the handler's end, where the other ranks wait.
        """
        if not self._ranks.all_take_part():
            return handle()  # An exception ends the server, so that no rank serves alone.
        reply = attempt(handle)
        if isinstance(reply, Failure):
            self._logger.error("The weight update failed: %s", reply)
            on_exception(str(reply))
            reply = reply_type(success=False, message=str(reply))
        message = self._ranks.first(None if reply.success else reply.message)
        return reply if message is None else reply_type(success=False, message=message)
