"""Gives a worker our allocator, and makes its sleep and wake safe to fail.

The hooks sit on the worker object, so they hold for subclasses and for trainers that call the
worker's methods themselves.
"""

import logging
import time
from collections.abc import Callable
from typing import Any

import torch
from vllm.device_allocator.cumem import CuMemAllocator

from tms_integrations import _memory, settings
from tms_integrations._base.units import format_bytes
from tms_integrations._engines.plugin import patching, questions
from tms_integrations._engines.plugin.memory import KV_CACHE, WEIGHTS, EngineMemory, own_gpu
from tms_integrations._engines.plugin.weights import WeightState
from tms_integrations.errors import OutOfMemoryError
from tms_integrations.vllm import _repairs, _targets, _transfers
from tms_integrations.vllm._adapters import AdapterSlot
from tms_integrations.vllm._allocator import GRAPHS, KEPT_TAGS, Allocator
from tms_integrations.vllm._executor import suspends_communicators
from tms_integrations.vllm._idle.worker import IdleWorker
from tms_integrations.vllm._models import WorkerModels
from tms_integrations.vllm._releases import Features
from tms_integrations.vllm._updates import UpdateHooks

_POLL_SECONDS = 0.2
_SPARE_BYTES = 64 << 20  # The driver cannot hand out the last few MiB that it reports as free.


def install(
    wrapper: Any, engine: str, features: Features, logger: logging.Logger, *, idles: bool
) -> str | None:
    """Returns None, or why the wrapper's worker has to stay on vLLM's allocator."""
    worker, allocator = wrapper.worker, CuMemAllocator.instance
    if isinstance(allocator, Allocator):
        allocator.reopen()
    elif allocator is not None and allocator.pointer_to_data:
        return "This process already holds memory from vLLM's allocator"
    else:
        name = f"dp{worker.vllm_config.parallel_config.data_parallel_index}-rank{worker.rank}"
        allocator = Allocator(EngineMemory(engine, name, logger), features)
        patching.apply(_targets.repairs(features), _repairs)

    hooks = WorkerHooks(worker, allocator, logger)
    patching.apply(_targets.on_worker(features), hooks, worker)
    if idles:
        hooks.idle = IdleWorker(worker, allocator.memory)
    CuMemAllocator.instance = allocator
    worker._memory_saver = hooks
    worker.memory_saver_stats = allocator.memory.report
    worker.memory_saver_set_adapter = hooks.set_adapter
    worker.memory_saver_answer = hooks.answer
    # A client looks for this name on the wrapper, to learn whether the plugin is here.
    wrapper.memory_saver_command = worker.memory_saver_command = hooks.command
    return None


class WorkerHooks:
    """The hooks of `_targets.on_worker`, and the steps by which several workers agree."""

    def __init__(self, worker: Any, allocator: Allocator, logger: logging.Logger) -> None:
        self._worker = worker
        self._allocator = allocator
        self._logger = logger
        self._woken: list[str] = []
        self._cache_woken = False
        self.idle: IdleWorker | None = None
        allocator.models = WorkerModels(worker, allocator.features)
        self._state = allocator.memory.weights = WeightState(allocator.models, logger)
        self.updates = UpdateHooks(worker, allocator.memory, self._state)
        self.require_unshared = self._state.require_unshared
        self.adapter = AdapterSlot(worker, self._state, allocator.features)
        allocator.memory.count_outside_cache(self._cache_bytes)

    def command(self, name: str, version: int = 0, update_info: Any = None) -> dict[str, Any]:
        """Runs one of the client's commands, and returns this worker's state."""
        if name == "status":
            self._state.refresh(quick=True)
        elif name == "expect_push":
            self._allocator.push_follows = True
        elif name == "release_graphs":
            self._allocator.release_graphs()
        elif name == "try_bucket":
            _transfers.try_bucket(self._worker, update_info)
        elif name == "begin_push":
            if (
                self.adapter.limits
                and not self._allocator.features.loads_weights_through_lora_layers
            ):
                _repairs.let_checkpoints_load_with_lora(self._worker.get_model().__class__)
            self.updates.begin_push()
        elif name == "abandon_push":
            self.updates.abandon_push()
        elif name == "commit_push":
            self._state.commit_push(version)
            self._allocator.memory.publish()
        else:
            raise ValueError(f"there is no command {name!r}")
        asleep = {WEIGHTS: _memory.is_paused(WEIGHTS), KV_CACHE: not self._kv_is_resident()}
        return {
            "index": _transfers.index_of(self._worker),
            "gpu": own_gpu(),
            "released": [tag for tag in asleep if asleep[tag]],
            "size_bytes": self._releasable_bytes(),
            "lora": self.adapter.limits,
            "weights": self._state.report(),
        }

    def set_adapter(self, adapter: dict[str, Any] | None, first_rank: int) -> dict[str, Any]:
        rank = _transfers.index_of(self._worker) - first_rank
        return {"unused": self.adapter.replace(adapter, rank)}

    def answer(self, question: dict[str, Any], first_rank: int) -> dict[str, Any]:
        """A server would turn a bare answer into text, unless it is a list or a dict."""
        rank = _transfers.index_of(self._worker) - first_rank
        return {"answer": questions.answer(question, self._state, rank)}

    def shares_weights(self) -> bool:
        return self._state.is_shared()

    def sleeps_or_updates(self) -> tuple[bool, bool]:
        sleeps = any(map(_memory.is_paused, self._allocator.tags)) or self._cache_is_released()
        return sleeps, self._worker._weight_update_active or self._state.in_push

    def shutdown(self, original: Callable[[], None]) -> None:
        original()
        self._allocator.release_pools()

    def warm_up(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        kept = [tag for tag in self._allocator.tags if tag in KEPT_TAGS]
        backups = dict.fromkeys(kept, settings.BACKUP.get())
        self._allocator.memory.ready(backups, prepare_by_default=False)
        return result

    def execute_model(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._allocator.memory.before_forward()
        return original(*args, **kwargs)

    def reserve_backup(self, level: int) -> None:
        """Take the room that `sleep(level)` will need."""
        kept, discardable = KEPT_TAGS, ()
        if level == 2 and self._allocator.features.discards_by_parameter:
            discardable = self._worker._discardable_parameters(self._worker.model_runner.model)
        elif level == 2:
            kept = KEPT_TAGS - {WEIGHTS}
        self._allocator.memory.reserve(self._allocator.plan_sleep(kept, discardable))

    def sleep(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        kv_was_resident, sleeps = self._kv_is_resident(), self._allocator.sleeps
        try:
            original(*args, **kwargs)
        except Exception as error:
            if isinstance(error, AssertionError) and self._allocator.sleeps > sleeps:
                # vLLM's last step asserts that the whole device has no less free memory.
                self._logger.info("Another process took GPU memory while this one fell asleep")
                return
            if suspends_communicators(self._worker.vllm_config.model_config):
                from vllm.distributed.parallel_state import suspend_device_comms

                # The other workers wait for this one there. They also have to wake together.
                suspend_device_comms()
            elif not _memory.is_paused(WEIGHTS) and kv_was_resident:
                # Our memory stayed, but vLLM had already let go of what it manages itself.
                self._worker.wake_up()
            raise

    def release_cache(self) -> None:
        if self._allocator.features.releases_cache_alone:
            self._worker.discard((KV_CACHE,))
        else:
            self._allocator.discard(KV_CACHE)

    def wake_up(self, original: Callable[..., None], tags: list[str] | None = None) -> None:
        self.take_memory(tags)
        original(tags)

    def take_memory(self, tags: list[str] | None, timeout: float | None = None) -> None:
        """Take all the GPU memory that this wake needs, or none. The rest cannot run out."""
        timeout = settings.RESUME_TIMEOUT.get() if timeout is None else timeout
        deadline = time.monotonic() + timeout
        self._woken, self._cache_woken = [], False
        self._woken = self._allocator.wake_up(tags, timeout)
        if (tags is None or KV_CACHE in tags) and self._cache_is_released():
            try:
                self._recommit_cache(deadline)
            except BaseException:
                self.give_memory_back()
                raise
            self._cache_woken = True
            self._allocator.memory.publish()

    def give_memory_back(self) -> None:
        """Undo the last `take_memory`."""
        if self._cache_woken:
            self._cache().release_physical()
        self._allocator.memory.undo_resume(self._woken)
        self._woken, self._cache_woken = [], False

    def _cache(self) -> Any:
        """The extensible KV cache, which vLLM maps and unmaps itself, or None."""
        return getattr(getattr(self._worker, "model_runner", None), "extensible_kv_cache", None)

    def _cache_bytes(self) -> tuple[int, int]:
        """How much of that cache is held, and how much is released."""
        if (cache := self._cache()) is None:
            return 0, 0
        size = int(cache.physical_bytes_for(cache.num_committed_blocks))
        return (size, 0) if cache.physical_bytes else (0, size)

    def _releasable_bytes(self) -> int:
        tags = self._allocator.tags
        if self._state.is_shared():
            tags = [tag for tag in tags if tag in (KV_CACHE, GRAPHS)]
        return sum(map(_memory.size_bytes, tags)) + sum(self._cache_bytes())

    def _kv_is_resident(self) -> bool:
        return not (_memory.is_paused(KV_CACHE) or self._cache_is_released())

    def _cache_is_released(self) -> bool:
        cache = self._cache()
        return cache is not None and cache.physical_bytes == 0

    def _recommit_cache(self, deadline: float) -> None:
        cache = self._cache()
        blocks = cache.num_committed_blocks
        needed = cache.physical_bytes_for(blocks)
        while True:
            free = torch.cuda.mem_get_info()[0]
            try:
                cache.recommit()
                return
            except RuntimeError:
                # A failed recommit forgets the cache's size: the next one would map nothing, and
                # the engine would go on to read unmapped memory.
                cache.release_physical()
                cache.num_committed_blocks = blocks
                if min(free, torch.cuda.mem_get_info()[0]) >= needed + _SPARE_BYTES:
                    raise  # There was room, so waiting would not help.
            while (left := deadline - time.monotonic()) > 0:
                time.sleep(min(left, _POLL_SECONDS))
                if (free := torch.cuda.mem_get_info()[0]) >= needed:
                    break
            else:
                raise OutOfMemoryError(
                    f"Waking {KV_CACHE!r} needs {format_bytes(needed)} of GPU memory, and "
                    f"{format_bytes(free)} is free. The engine stays asleep: free some memory "
                    "and wake it again."
                )
