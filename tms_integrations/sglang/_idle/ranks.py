"""Has all ranks of a replica start, release and wake together, as its `Idler` decides."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from sglang.srt.constants import GPU_MEMORY_ALL_TYPES
from sglang.srt.constants import GPU_MEMORY_TYPE_CUDA_GRAPH as GRAPHS
from sglang.srt.managers import io_struct

from tms_integrations import _memory
from tms_integrations._engines.plugin.failures import Failure
from tms_integrations._engines.plugin.idle import Footprint, Idler, Step
from tms_integrations._engines.plugin.memory import KV_CACHE, WEIGHTS, own_gpu
from tms_integrations.sglang import _failures
from tms_integrations.sglang._adapter import Adapter
from tms_integrations.sglang._idle import sizing, steps
from tms_integrations.sglang._idle.gate import Gate, RankState
from tms_integrations.sglang._ranks import own_rank
from tms_integrations.sglang._releases import Features
from tms_integrations.sglang._scheduler import Hooks

_Handler = Callable[..., Any]

_BYTES_PER_TOKEN = 3 << 19  # what SGLang sets aside for the activations of a prefill
_CACHES_WITH_THREADS = (
    "enable_hierarchical_cache",
    "enable_lmcache",
    "enable_unified_cache_external_linker",
)


class IdleHooks:
    """The hooks of `_targets.idle_scheduler`. They lie around those of `Hooks`."""

    # These are set while the scheduler starts.
    _arguments: Mapping[str, Any]
    _world: Any  # the group of all the replica's ranks

    def __init__(
        self, adapter: Adapter, hooks: Hooks, features: Features, logger: logging.Logger
    ) -> None:
        self._adapter = adapter
        self._hooks = hooks
        self._ranks = hooks.ranks
        self._features = features
        self._logger = logger
        self._scheduler: Any = None
        self._state = RankState()
        self._while_starting = ExitStack()
        self._in_step = False
        # Only the first rank has these two.
        self._idler: Idler[Any] | None = None
        self._gate: Gate | None = None
        hooks.idle_report = self._report

    def constructing(
        self, original: _Handler, scheduler: Any, server_args: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._scheduler, self._arguments = scheduler, self._features.arguments(server_args)
        with self._while_starting:
            original(scheduler, server_args, *args, **kwargs)

    def ranks_have_met(self, original: _Handler, *args: Any, **kwargs: Any) -> Any:
        """They have yet to make NCCL's buffers and to measure the free memory."""
        self._world = original(*args, **kwargs)
        if self._scheduler is None:  # Other processes use SGLang's groups too.
            return self._world
        gpus = self._world.all_gather_object(own_gpu())
        spared = None
        if own_rank() == 0:
            name = f"SGLang {self._arguments['served_model_name']}"
            replica = f"dp{self._features.dp_rank(self._scheduler) or 0}"
            self._idler = Idler(name, replica, self._logger)
            share = sizing.share_of_gpu(self._arguments["mem_fraction_static"])
            self._idler.start((gpu, share) for gpu in gpus)
            spared = [self._idler.spared_bytes(gpu) for gpu in gpus]
        spared = self._world.all_gather_object(spared)[0]  # The other ranks wait here for the room.
        self._while_starting.enter_context(sizing.counting_as_free(spared[own_rank()]))
        return self._world

    def started(self, original: _Handler, scheduler: Any) -> None:
        original(scheduler)
        footprints = self._world.all_gather_object(self._footprint())
        if self._idler:
            obstacle = _context_obstacle(scheduler, self._arguments)
            self._idler.ready(
                footprints,
                keeps_context=obstacle,
                shares_weights=lambda: self._adapter.memory.require_weights().is_shared(),
            )

    def receive(self, original: _Handler, receiver: Any, *args: Any, **kwargs: Any) -> Any:
        if self._idler is None:
            return original(receiver, *args, **kwargs)
        if self._gate is None:
            memory = self._adapter.memory
            self._gate = Gate(
                self._scheduler, receiver, self._idler, memory, self._state, self._features
            )
        return self._gate.receive(lambda: original(receiver, *args, **kwargs))

    def join(self, original: _Handler, updater: Any, request: Any) -> Any:
        self._state.has_joined_group = True
        return original(updater, request)

    def release(self, original: _Handler, updater: Any, request: Any) -> Any:
        reply = original(updater, request)
        if not (self._in_step or _failures.in_release_reply(reply)):
            self._state.idle_tags.clear()  # They now stay released until someone resumes them.
        return reply

    def resume(self, original: _Handler, updater: Any, request: Any) -> Any:
        """For a resume that someone has asked for, the neighbours make room too."""
        if self._in_step:
            return original(updater, request)
        tags = list(request.tags or GPU_MEMORY_ALL_TYPES)
        if KV_CACHE in tags:
            tags.append(GRAPHS)  # Its sender may not know that idling has put graphs under a tag.
        paused = set(filter(_memory.is_paused, tags))
        with ExitStack() as turn:

            def take_turn() -> None:
                if self._idler and paused:
                    parts = {"cache": KV_CACHE in paused, "weights": WEIGHTS in paused}
                    turn.enter_context(self._idler.room_for_resume(**parts))

            failure = self._ranks.first_failure(take_turn)
            if failure and self._ranks.all_take_part():
                return self._hooks.failed(io_struct.ResumeMemoryOccupationReqOutput(), failure)
            return original(updater, type(request)(tags=tags))

    def step(self, original: _Handler, scheduler: Any, request: Any) -> Any:
        step = steps.in_request(request)
        if step is None:
            return original(scheduler, request)
        if self._ranks.all_take_part() and all(self._ranks.gather(scheduler.is_fully_idle())):
            self._take(step)
        elif self._idler:
            self._idler.put_off()
        return None

    def _take(self, step: Step) -> None:
        self._in_step = True
        try:
            failure = self._wake() if step is Step.WAKE else self._release(step)
        finally:
            self._in_step = False
        footprints = [] if step is Step.WAKE else self._ranks.gather(self._footprint())
        if self._idler:
            self._idler.done(failure, footprints)

    def _release(self, step: Step) -> Failure | None:
        updater = self._features.updater(self._scheduler)
        tags = [KV_CACHE] if step is Step.RELEASE_CACHE else GPU_MEMORY_ALL_TYPES
        before = set(updater.offload_tags)
        request = io_struct.ReleaseMemoryOccupationReqInput(tags=tags)
        reply = updater.release_memory_occupation(request)
        self._state.idle_tags |= updater.offload_tags - before
        return _failures.in_release_reply(reply)

    def _wake(self) -> Failure | None:
        tags = sorted(self._state.idle_tags)
        failure = self._hooks.resume_on_all_ranks(tags, timeout=0)
        if tags and failure is None:
            request = io_struct.ResumeMemoryOccupationReqInput(tags=tags)
            self._features.updater(self._scheduler).resume_memory_occupation(request)
            self._state.idle_tags.clear()
        return failure

    def _footprint(self) -> Footprint:
        """The headroom is that of the largest prefill, if the arguments leave so much."""
        scheduler = self._scheduler
        total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        left = (1 - self._arguments["mem_fraction_static"]) * total
        tokens = scheduler.chunked_prefill_size or scheduler.max_prefill_tokens
        return self._adapter.memory.footprint(int(min(left, tokens * _BYTES_PER_TOKEN)))

    def _report(self) -> dict[str, Any]:
        figures = {"idle": self._idler.report()} if self._idler else {}
        return {"in_idle_sleep": bool(self._state.idle_tags), **figures}


def _context_obstacle(scheduler: Any, arguments: Mapping[str, Any]) -> str | None:
    if getattr(scheduler, "rust_server", None) and scheduler.model_config.is_multimodal:
        return "the Rust front end processes images in the scheduler's process, at any time"
    if arguments.get("mm_feature_transport") not in (None, "cpu"):
        return "with this --mm-feature-transport, images arrive in GPU memory"
    if any(map(arguments.get, _CACHES_WITH_THREADS)):
        return "the threads of a hierarchical or external cache make CUDA calls of their own"
    return None
