"""Follows SGLang's weight updates, and turns a failure on any rank into the reply."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers import io_struct

from tms_integrations._engines.plugin.failures import Failure, attempt
from tms_integrations._engines.plugin.weights import WeightState
from tms_integrations.sglang import _commands, _requests
from tms_integrations.sglang._adapter import Adapter
from tms_integrations.sglang._ranks import Ranks
from tms_integrations.sglang._releases import Features

_Handler = Callable[..., Any]


class UpdateHooks:
    def __init__(
        self, adapter: Adapter, ranks: Ranks, features: Features, logger: logging.Logger
    ) -> None:
        self._adapter = adapter
        self._ranks = ranks
        self._has_sessions = features.has_sessions
        self._logger = logger

    @property
    def _state(self) -> WeightState:
        return self._adapter.memory.require_weights()

    def begin(self, original: _Handler, updater: Any, request: Any) -> Any:
        if updater._session is not None:
            return original(updater, request)  # It refuses.
        if refusal := self._refusal_if_shared(request):
            return refusal
        reply = self._agreed(
            lambda: original(updater, request),
            io_struct.BeginWeightUpdateReqOutput,
            on_exception=lambda _: self._ranks.barrier(),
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
                on_exception=lambda _: self._ranks.barrier(),
            )

        return self.load(agreed, updater, request)

    def load(self, original: _Handler, updater: Any, request: Any) -> Any:
        if not self._has_sessions:
            if not self._state.in_push:
                return self.replace(original, updater, request)
            self._state.update_started()  # A command ends it.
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
            on_exception=self._ranks.close_session,
        )
        updater._session = None
        return self._finished(reply)

    def replace(self, original: _Handler, updater: Any, request: Any) -> Any:
        """For the updates that need no session."""
        if refusal := self._refusal_if_shared(request):
            return refusal
        self._state.update_started(finishes_after_load=True)
        return self._finished(original(updater, request))

    def replace_from_disk(self, original: _Handler, updater: Any, request: Any) -> Any:
        def agreed(updater: Any, request: Any) -> Any:
            draft_worker, dtype = updater.draft_worker, torch.get_default_dtype()
            if self._state.in_push:
                updater.draft_worker = None  # or SGLang would load the folder into the draft too
            try:
                return self._agreed(
                    lambda: original(updater, request), io_struct.UpdateWeightFromDiskReqOutput
                )
            finally:
                updater.draft_worker = draft_worker
                torch.set_default_dtype(dtype)  # Older loaders leave the model's set if they raise.

        return self.replace(agreed, updater, request)

    def check_weights(self, original: _Handler, updater: Any, request: Any) -> Any:
        """One of this debugging aid's actions fills the weights with noise."""
        writes = request.action == "reset_tensors"
        return (writes and self._refusal_if_shared(request)) or original(updater, request)

    def _refusal_if_shared(self, request: Any) -> Any:
        failure = self._ranks.first_failure(lambda: self._state.require_unshared("update"))
        return failure and _requests.refusal(request, str(failure))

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
