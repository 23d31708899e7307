"""Puts an `Idler` between an engine core's inputs and its scheduler."""

import contextlib
import queue
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tms_integrations._engines.plugin import patching
from tms_integrations._engines.plugin.idle import POLL_SECONDS, Admit, Depth, Idler, Refuse, Step
from tms_integrations._native import checkpoint
from tms_integrations.vllm import _targets
from tms_integrations.vllm._executor import GIVE_BACK, RESERVE, TAKE
from tms_integrations.vllm._idle.refusals import refusal
from tms_integrations.vllm._idle.steps import Steps
from tms_integrations.vllm._releases import Features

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
# The same for the workers' methods. `tms-integrations stats URL` calls the first two.
_PASSIVE_IN_WORKERS = ("__dir__", _STATS, RESERVE)


class Input(NamedTuple):
    """An item of the core's input queue."""

    kind: Any  # an EngineCoreRequestType
    body: Any  # for ADD: the request and its wave; for UTILITY: client, call, method, arguments


class Loop:
    """The hooks of `_targets.on_idle_core`. They run on the thread of the core's loop."""

    def __init__(self, core: Any, idler: Idler[Input], features: Features) -> None:
        from vllm.v1 import engine

        self._vllm, self._kinds = engine, engine.EngineCoreRequestType
        self._core = core
        self._idler = idler
        self._features = features
        self._steps = Steps(core, idler)
        self._handle = core._handle_client_request
        self._has_had_request = False
        self._memory_is_taken = False  # by the server, for the wake that it asks for next
        # A call to the workers may release memory or open an update without the core's knowledge.
        self._workers_were_called = self._workers_sleep = self._workers_update = False

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        core = self._core
        patching.apply(_targets.on_idle_core(self._features), self, core)
        core.input_queue.get = patching.wrapper(core.input_queue, "get", self.wait_for_input)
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
        while True:
            # A session of streaming input keeps its blocks while it has nothing to compute.
            if self._poll(busy=bool(self._core.scheduler.requests)):
                return self._kinds.WAKEUP, None
            with contextlib.suppress(queue.Empty):
                return original(timeout=POLL_SECONDS)

    def step(self, original: _Call) -> Any:
        """The poll comes second, so that no request's first token waits for it."""
        result = original()
        self._poll(busy=True)
        return result

    def handle_input(self, original: _Call, kind: Any, body: Any) -> None:
        item = Input(kind, body)
        if kind == self._kinds.ADD:
            self._has_had_request = True
            # More input for a running request cannot wait for that request's end.
            is_new = body[0].request_id not in self._core.scheduler.requests
            held = is_new and self._idler.hold(item)
        elif kind == self._kinds.UTILITY:
            held = self._needs_memory(*body[2:]) and self._idler.hold(item, control=True)
        else:
            held = False
            if kind == self._kinds.ABORT:
                self._abort_held(body)
        if not held:
            original(kind, body)

    def collective_rpc(
        self, original: _Call, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        if method == _STATS:
            first, *others = original(method, timeout, args, kwargs)
            return [first | {"idle": self._idler.report()}, *others]
        self._workers_were_called = True
        with self._room_to_wake(*args) if method == TAKE else contextlib.nullcontext():
            replies = original(method, timeout, args, kwargs)
        if method in (TAKE, GIVE_BACK):
            self._memory_is_taken = method == TAKE
        return replies

    def sleep(self, original: _Call, *args: Any, **kwargs: Any) -> Any:
        """It takes over from an idle sleep, without a wake in between."""
        if self._idler.depth == Depth.NO_CONTEXT:
            self._steps.restore_context_for_sleep()
        return original(*args, **kwargs)

    def wake_up(self, original: _Call, tags: list[str] | None = None) -> Any:
        is_taken, self._memory_is_taken = self._memory_is_taken, False
        with contextlib.nullcontext() if is_taken else self._room_to_wake(tags):
            return original(tags)

    def is_sleeping(self, original: _Call) -> bool:
        """Routers and trainers take this to mean that requests are not served."""
        return bool(original() and not self._sleeps_idly())

    def probe(self, original: _Call) -> Any:
        return self._vllm.EngineHealthState.OK if self._sleeps_idly() else original()

    def shutdown(self, original: _Call) -> None:
        if not checkpoint.is_released():  # Otherwise its first CUDA call would never return.
            original()

    def _room_to_wake(self, tags: list[str] | None) -> contextlib.AbstractContextManager[None]:
        asleep = self._core.model_executor.sleeping_tags
        due = asleep if tags is None else asleep.intersection(tags)
        if not due:
            return contextlib.nullcontext()
        return self._idler.room_for_resume(cache="kv_cache" in due, weights="weights" in due)

    def _abort_held(self, names: list[str]) -> None:
        def is_named(item: Input) -> bool:
            return self._is_request(item) and item.body[0].request_id in names

        for item in self._idler.drop(is_named):
            self._end_request(item.body[0])

    def _sleeps_idly(self) -> bool:
        return self._idler.depth > Depth.AWAKE and not self._core.is_scheduler_paused()

    def _is_request(self, item: Input) -> bool:
        return bool(item.kind == self._kinds.ADD)

    def _needs_memory(self, method: str, args: Any) -> bool:
        if method == "collective_rpc":
            return args[0] not in _PASSIVE_IN_WORKERS
        return not (method in _PASSIVE or (method == "sleep" and args and args[0]))

    def _poll(self, *, busy: bool) -> bool:
        """Do all that is due. Returns True if the core has been given inputs."""
        while True:
            asleep = self._core.is_scheduler_paused() or self._sleeps_by_other_call()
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

    def _sleeps_by_other_call(self) -> bool:
        if self._idler.depth > Depth.AWAKE:
            return False
        if self._workers_were_called:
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
        for item in items:
            if self._is_request(item):
                request = item.body[0]
                self._end_request(request, refusal(request.request_id, cause, self._features))
            else:
                client, call = item.body[:2]
                failed = self._vllm.UtilityOutput(call, failure_message=cause)
                self._send(client, utility_output=failed)

    def _end_request(self, request: Any, *outputs: Any) -> None:
        """A server with several replicas counts each request as load until it hears of its end."""
        ended = {request.request_id}
        self._send(request.client_index, outputs=list(outputs), finished_requests=ended)

    def _send(self, client: int, **fields: Any) -> None:
        self._core.output_queue.put_nowait((client, self._vllm.EngineCoreOutputs(**fields)))
