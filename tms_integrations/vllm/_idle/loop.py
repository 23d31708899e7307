"""Puts an `Idler` between an engine core's inputs and its scheduler."""

import contextlib
import queue
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tms_integrations._engines.plugin import patching
from tms_integrations._engines.plugin.idle import POLL_SECONDS, Admit, Depth, Idler, Refuse, Step
from tms_integrations._engines.plugin.refusals import PREFIX
from tms_integrations._native import checkpoint
from tms_integrations.vllm import _targets
from tms_integrations.vllm._idle.steps import Steps

_Call = Callable[..., Any]
_STATS = "memory_saver_stats"
# The core's methods that need no GPU. They neither wake the engine nor keep it awake.
_PASSIVE = frozenset(
    {
        *("check_health_generate", "checkpoint_state", "is_inference_ready", "is_sleeping"),
        *("is_scheduler_paused", "get_kv_cache_group_metadata", "get_supported_tasks"),
        *("get_weight_version", "set_weight_version", "list_loras"),
        *("reset_mm_cache", "reset_prefix_cache"),
    }
)


class Input(NamedTuple):
    """An item of the core's input queue."""

    kind: Any  # an EngineCoreRequestType
    body: Any  # for ADD: the request and its wave; for UTILITY: client, call, method, arguments


class Loop:
    """The hooks of `_targets.ON_IDLE_CORE`. They run on the thread of the core's loop."""

    def __init__(self, core: Any, idler: Idler[Input]) -> None:
        from vllm.v1 import engine

        self._vllm, self._kinds = engine, engine.EngineCoreRequestType
        self._core = core
        self._idler = idler
        self._steps = Steps(core, idler)
        self._handle = core._handle_client_request
        self._has_had_request = False
        # A call to the workers may release memory or open an update without the core's knowledge.
        self._workers_were_called = self._workers_sleep = self._workers_update = False

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        core = self._core
        table = _targets.ON_IDLE_CORE
        if hasattr(core, "check_health_generate"):
            table = table | _targets.FORWARD_PROBE
        patching.apply(table, self, core)
        patching.apply({"queue:Queue.get": "wait_for_input"}, self, core.input_queue)
        self._steps.ready()
        try:
            yield
        finally:
            self._refuse(self._idler.drop(lambda _: True), "The engine is shutting down.")
            self._idler.close()

    def wait_for_input(self, original: _Call, block: bool = True) -> Any:
        """The core blocks here whenever it has no work."""
        if not block:
            return original(False)
        core = self._core
        while True:
            # A session of streaming input keeps its blocks while it has nothing to compute.
            handled = self._poll(busy=bool(core.scheduler.requests))
            if handled:
                return self._kinds.WAKEUP, None
            with contextlib.suppress(queue.Empty):
                return original(timeout=POLL_SECONDS)

    def step(self, original: _Call) -> Any:
        self._poll(busy=True)
        return original()

    def handle_input(self, original: _Call, kind: Any, body: Any) -> None:
        item = Input(kind, body)
        if kind == self._kinds.ADD:
            self._has_had_request = True
            # More input for a running request cannot wait for that request's end.
            held = body[0].request_id not in self._core.scheduler.requests and self._idler.hold(
                item
            )
        elif kind == self._kinds.UTILITY:
            held = self._needs_memory(*body[2:]) and self._idler.hold(item, control=True)
        else:
            held = False
            if kind == self._kinds.ABORT:
                self._idler.drop(
                    lambda one: self._is_request(one) and one.body[0].request_id in body
                )
        if not held:
            original(kind, body)

    def collective_rpc(self, original: _Call, method: Any, *args: Any, **kwargs: Any) -> Any:
        if method != _STATS:
            self._workers_were_called = True
            return original(method, *args, **kwargs)
        first, *others = original(method, *args, **kwargs)
        return [first | {"idle": self._idler.report()}, *others]

    def sleep(self, original: _Call, *args: Any, **kwargs: Any) -> Any:
        """It takes over from an idle sleep, without a wake in between."""
        if self._idler.depth == Depth.NO_CONTEXT:
            self._steps.restore_context_for_sleep()
        return original(*args, **kwargs)

    def wake_up(self, original: _Call, tags: list[str] | None = None) -> Any:
        asleep = self._core.model_executor.sleeping_tags
        due = asleep if tags is None else asleep.intersection(tags)
        if not due:
            return original(tags)
        with self._idler.room_for_resume(cache="kv_cache" in due, weights="weights" in due):
            return original(tags)

    def is_sleeping(self, original: _Call) -> bool:
        """Routers and trainers take this to mean that requests are not served."""
        return bool(original() and not self._sleeps_idly())

    def probe(self, original: _Call) -> Any:
        return self._vllm.EngineHealthState.OK if self._sleeps_idly() else original()

    def shutdown(self, original: _Call) -> None:
        if not checkpoint.is_released():  # Otherwise its first CUDA call would never return.
            original()

    def _sleeps_idly(self) -> bool:
        return self._idler.depth > Depth.AWAKE and not self._core.is_scheduler_paused()

    def _is_request(self, item: Input) -> bool:
        return bool(item.kind == self._kinds.ADD)

    def _needs_memory(self, method: str, args: Any) -> bool:
        if method == "collective_rpc":
            return bool(args[0] != _STATS)
        return not (method in _PASSIVE or (method == "sleep" and args and args[0]))

    def _poll(self, *, busy: bool) -> bool:
        """Do all that is due. Returns True if the core has been given inputs."""
        while True:
            asleep = self._core.is_scheduler_paused() or self._sleeps_by_other_call(busy)
            match self._idler.poll(busy=busy or self._workers_update, asleep_by_request=asleep):
                case None:
                    return False
                case Admit(items):
                    for item in items:
                        self._handle(*item)
                    return True
                case Refuse(items, cause):
                    self._refuse(self._without_first_adapters(items), cause)
                    return False
                case Step() as step:
                    self._steps.take(step)

    def _sleeps_by_other_call(self, busy: bool) -> bool:
        if self._idler.depth > Depth.AWAKE:
            return False
        if self._workers_were_called and not busy:
            self._workers_were_called = False
            self._workers_sleep, self._workers_update = self._steps.workers_sleep_or_update()
        return bool(self._workers_sleep or self._core.model_executor.is_sleeping)

    def _without_first_adapters(self, items: list[Input]) -> list[Input]:
        """A server loads its --lora-modules as the last part of its start, which has no limit."""
        return [
            item
            for item in items
            if self._has_had_request
            or item.body[2] != "add_lora"
            or not self._idler.hold(item, control=True)
        ]

    def _refuse(self, items: list[Input], cause: str) -> None:
        vllm = self._vllm
        for item in items:
            if self._is_request(item):
                client, name = item.body[0].client_index, item.body[0].request_id
                ending = {"finish_reason": vllm.FinishReason.ERROR, "stop_reason": PREFIX + cause}
                outputs = [vllm.EngineCoreOutput(name, [], **ending)]
                reply = vllm.EngineCoreOutputs(outputs=outputs, finished_requests={name})
            else:
                client, call = item.body[:2]
                failed = vllm.UtilityOutput(call, failure_message=cause)
                reply = vllm.EngineCoreOutputs(utility_output=failed)
            self._core.output_queue.put_nowait((client, reply))
