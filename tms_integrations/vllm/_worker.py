"""Gives a worker our allocator, and makes its sleep and wake safe to fail.

The hooks sit on the worker object, so they hold for subclasses and for trainers that call the
worker's methods themselves.
"""

import logging
import re
import time
from collections.abc import Callable
from typing import Any

import torch
from vllm.device_allocator.cumem import CuMemAllocator

from tms_integrations import _memory, settings
from tms_integrations._base.units import format_bytes
from tms_integrations._engines.plugin.memory import EngineMemory
from tms_integrations._engines.plugin.patching import wrap
from tms_integrations.errors import OutOfMemoryError
from tms_integrations.vllm._allocator import GRAPHS, KV_CACHE, WEIGHTS, Allocator

_POLL_SECONDS = 0.2


def install(worker: Any, engine: str, logger: logging.Logger) -> str | None:
    """Returns None, or why this worker has to stay on vLLM's allocator."""
    allocator = CuMemAllocator.instance
    if isinstance(allocator, Allocator):
        allocator.reopen()
    elif allocator is not None and allocator.pointer_to_data:
        return "This process already holds memory from vLLM's allocator"
    else:
        name = f"dp{worker.vllm_config.parallel_config.data_parallel_index}-rank{worker.rank}"
        allocator = CuMemAllocator.instance = Allocator(EngineMemory(engine, name, logger))

    hooks = WorkerHooks(worker, allocator, logger)
    wrap(worker, "compile_or_warm_up_model", hooks.warm_up)
    wrap(worker, "sleep", hooks.sleep)
    wrap(worker, "wake_up", hooks.wake_up)
    worker.memory_saver_stats = allocator.memory.report
    worker._memory_saver = hooks
    return None


class WorkerHooks:
    def __init__(self, worker: Any, allocator: Allocator, logger: logging.Logger) -> None:
        self._worker = worker
        self._allocator = allocator
        self._logger = logger
        self._woken: list[str] = []
        self._cache_woken = False

    def warm_up(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        kept = [tag for tag in self._allocator.tags if tag in (WEIGHTS, "runtime", GRAPHS)]
        plan = dict.fromkeys(kept, settings.BACKUP.get())
        self._allocator.memory.ready(plan, prepare_by_default=False)
        return result

    def sleep(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        kv_was_resident = not _memory.is_paused(KV_CACHE) and not self._cache_is_released()
        try:
            original(*args, **kwargs)
        except Exception as error:
            if isinstance(error, AssertionError) and "Memory usage increased" in str(error):
                # vLLM's last step compares the whole device's free memory, before and after.
                self._logger.info("Another process took GPU memory while this one fell asleep")
                return
            if not _memory.is_paused(WEIGHTS) and kv_was_resident:
                # Our memory stayed, but vLLM had already let go of what it manages itself.
                self._worker.wake_up()
            raise

    def wake_up(self, original: Callable[..., None], tags: list[str] | None = None) -> None:
        self.take_memory(tags)
        original(tags)

    def take_memory(self, tags: list[str] | None) -> None:
        """Take all the GPU memory that this wake needs, or none. The rest cannot run out."""
        deadline = time.monotonic() + settings.RESUME_TIMEOUT.get()
        self._woken, self._cache_woken = [], False
        self._woken = self._allocator.wake_up(tags)
        if (tags is None or KV_CACHE in tags) and self._cache_is_released():
            try:
                self._recommit_cache(deadline)
            except BaseException:
                self.give_memory_back()
                raise
            self._cache_woken = True

    def give_memory_back(self) -> None:
        """Undo the last `take_memory`."""
        if self._cache_woken:
            self._cache().release_physical()
        self._allocator.undo_wake_up(self._woken)
        self._woken, self._cache_woken = [], False

    def _cache(self) -> Any:
        """The extensible KV cache, which vLLM maps and unmaps itself, or None."""
        return getattr(getattr(self._worker, "model_runner", None), "extensible_kv_cache", None)

    def _cache_is_released(self) -> bool:
        cache = self._cache()
        return cache is not None and cache.physical_bytes == 0

    def _recommit_cache(self, deadline: float) -> None:
        cache = self._cache()
        blocks = cache.num_committed_blocks
        needed = cache.physical_bytes_for(blocks)
        while True:
            try:
                cache.recommit()
                return
            except RuntimeError as error:
                # A failed recommit forgets the cache's size: the next one would map nothing, and
                # the engine would go on to read unmapped memory.
                cache.release_physical()
                cache.num_committed_blocks = blocks
                if not re.search("out.of.memory", str(error), re.IGNORECASE):
                    raise
            free = torch.cuda.mem_get_info()[0]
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
