"""Holds requests back on a replica's first rank, while the engine sleeps or gives way."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sglang.srt.constants import GPU_MEMORY_ALL_TYPES
from sglang.srt.managers import io_struct
from sglang.srt.managers.scheduler import is_health_check_generate_req

from tms_integrations._engines.plugin.failures import Failure, attempt
from tms_integrations._engines.plugin.idle import Admit, Depth, Idler, Refuse, Step
from tms_integrations._engines.plugin.memory import EngineMemory
from tms_integrations.errors import OutOfMemoryError
from tms_integrations.sglang._idle import steps
from tms_integrations.sglang._idle.front_end import FrontEnd
from tms_integrations.sglang._idle.warm_up import WarmUp
from tms_integrations.sglang._releases import Features
from tms_integrations.sglang._requests import prompts_in

# SGLang's handlers for these make no CUDA call in an engine that has no requests. They are listed
# by name, because no release has them all.
_NEED_NO_GPU = frozenset(
    {
        *("GetInternalStateReq", "GetLoadsReqInput", "GetHiCacheL3LayoutReq"),
        *("ListExternalCorporaReqInput", "OpenSessionReqInput", "CloseSessionReqInput"),
        *("ConfigureLoggingReq", "FreezeGCReq", "UpdateWeightVersionReqInput"),
        *("AbortReq", "ShutdownReq"),
    }
)
_IN_GROUP = Failure("MemorySaverError", "it has joined an NCCL group for weight updates")


@dataclass
class RankState:
    """What the hooks of each rank keep up to date, and the first rank's gate reads."""

    idle_tags: set[str] = field(default_factory=set)  # released without anyone's asking
    has_joined_group: bool = False


class Gate:
    """It takes the place of SGLang's input blocker, which sees requests before any other rank."""

    def __init__(
        self,
        scheduler: Any,
        receiver: Any,
        idler: Idler[Any],
        memory: EngineMemory,
        state: RankState,
        features: Features,
    ) -> None:
        self._scheduler = scheduler
        self._updater = features.updater(scheduler)
        self._idler = idler
        self._memory = memory
        self._weights = memory.require_weights()
        self._state = state
        self._features = features
        self._loop_spins = not features.arguments(scheduler.server_args)["sleep_on_idle"]
        self._warm_up = WarmUp()
        self._front_end = FrontEnd(scheduler, features)
        self._front_end.shorten_sglangs_wait()
        self._blocker = receiver.input_blocker
        object.__setattr__(receiver, "input_blocker", self)  # It may be a frozen dataclass.

    def receive(self, receive: Callable[[], list[Any]]) -> list[Any]:
        """SGLang's loop may make CUDA calls, so it stands here while the context is released."""
        requests = receive()
        while self._idler.depth == Depth.NO_CONTEXT:
            self._scheduler.process_input_requests(requests)
            self._features.publish_load(self._scheduler)
            requests = receive()
        return requests

    def handle(self, arrived: list[Any]) -> list[Any]:
        """The requests for this round of SGLang's loop."""
        if self._blocker is not None:
            arrived = self._blocker.handle(arrived)
        passed = [request for request in arrived if self._passes(request)]
        self._follow_idler(passed)
        depth = self._idler.depth
        would_spin = depth == Depth.NO_CONTEXT or self._loop_spins
        if depth > Depth.AWAKE and would_spin and not passed:
            self._front_end.wait()
        return passed

    def _follow_idler(self, passed: list[Any]) -> None:
        while action := self._idler.poll(
            busy=bool(passed) or self._is_busy(),
            asleep_by_request=not self._updater.offload_tags <= self._state.idle_tags,
        ):
            if isinstance(action, Admit):
                passed += action.requests
            elif isinstance(action, Refuse):
                for request in action.requests:
                    self._refuse(request, action.cause)
                break
            elif action is Step.RELEASE_CONTEXT:
                in_group = self._state.has_joined_group
                self._idler.done(_IN_GROUP if in_group else attempt(self._memory.release_context))
            elif action is Step.RESTORE_CONTEXT:
                self._idler.done(attempt(self._memory.restore_context))
            else:
                passed.append(steps.as_request(action))

    def _is_busy(self) -> bool:
        scheduler, features = self._scheduler, self._features
        return bool(
            not scheduler.running_batch.is_empty()  # This is the quick answer in most rounds.
            or not scheduler.is_fully_idle()
            or features.has_other_work(scheduler)
            or (features.has_sessions and self._updater._session is not None)
            or self._weights.in_push
            or self._warm_up.is_expected()
        )

    def _passes(self, request: Any) -> bool:
        """Whether `request` goes on now. If not, it is held or has its answer."""
        prompts = prompts_in(request)
        if not prompts:
            return self._control_passes(request)
        if is_health_check_generate_req(request):
            if not (serves := self._idler.serves):
                self._front_end.answer_probe(request)
            return serves
        self._warm_up.saw_request()
        # The parts of a batch are held one by one, because an abort may name any of them.
        held = [self._idler.hold(one, control=self._warm_up.is_expected()) for one in prompts]
        return not any(held)

    def _control_passes(self, request: Any) -> bool:
        idler, kind = self._idler, type(request).__name__
        if kind == "AbortReq":
            for aborted in idler.drop(lambda held: _is_aborted(held, request)):
                self._front_end.abort(aborted, request.finished_reason)
        elif kind == "FreezeGCReq":
            self._warm_up.has_ended()  # Newer servers send this once they are up.
        elif kind == "ShutdownReq" and idler.depth == Depth.NO_CONTEXT:
            idler.close()
            os._exit(0)  # SGLang's own way out makes CUDA calls.
        elif kind == "FlushCacheReqInput" and idler.depth > Depth.AWAKE:
            self._front_end.reply(io_struct.FlushCacheReqOutput(success=True), request)
            return False  # The release has flushed it.
        elif kind == "ReleaseMemoryOccupationReqInput" and self._takes_the_sleep_over(request):
            return self._regain_context(request)
        return kind in _NEED_NO_GPU or not idler.hold(request, control=True)

    def _takes_the_sleep_over(self, release: Any) -> bool:
        """Otherwise the engine wakes first: for earlier requests, or for tags that are to stay."""
        return (
            self._idler.depth > Depth.AWAKE
            and not self._idler.report()["waiting_requests"]
            and self._state.idle_tags.issubset(release.tags or GPU_MEMORY_ALL_TYPES)
        )

    def _regain_context(self, request: Any) -> bool:
        try:
            if self._idler.depth == Depth.NO_CONTEXT:
                with self._idler.room_for_restore():
                    self._memory.restore_context()
        except OutOfMemoryError as error:
            self._refuse(request, str(error))
            return False
        return True

    def _refuse(self, request: Any, cause: str) -> None:
        if not self._front_end.refuse(request, cause):
            self._idler.hold(request)  # Its sender cannot be told, so it goes on waiting.


def _is_aborted(held: Any, abort: Any) -> bool:
    return bool(prompts_in(held) and (abort.abort_all or held.rid.startswith(abort.rid)))
