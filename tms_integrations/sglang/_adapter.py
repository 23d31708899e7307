"""What SGLang gets from `TorchMemorySaverAdapter.create(enable=True)`."""

import functools
import logging
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from sglang.srt.constants import GPU_MEMORY_ALL_TYPES
from sglang.srt.constants import GPU_MEMORY_TYPE_CUDA_GRAPH as GRAPHS
from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS as WEIGHTS
from sglang.srt.environ import envs
from sglang.srt.model_executor.runner_utils.pool import (
    get_global_graph_memory_pool,
    set_global_graph_memory_pool,
)
from sglang.srt.runtime_context import get_parallel

from tms_integrations import _memory, settings, torch_memory_saver
from tms_integrations._engines.plugin.memory import EngineMemory, Release


class Adapter:
    """SGLang's adapter interface over our saver. In the launcher, it is never used."""

    enabled = True

    def __init__(self, engine: str, logger: logging.Logger) -> None:
        self._engine = engine
        self._logger = logger
        self._collected: list[str] | None = None
        self.kept: set[str] = set()  # the tags of which at least one region has a backup
        self.keeps_target: bool | None = None

    @functools.cached_property
    def memory(self) -> EngineMemory:
        """Made at the first region, when the scheduler has its device and its ranks."""
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        memory = EngineMemory(
            self._engine, f"dp{get_parallel().dp_rank or 0}-rank{rank}", self._logger
        )
        _memory.declare(*GPU_MEMORY_ALL_TYPES)
        if envs.SGLANG_MEMORY_SAVER_CUDA_GRAPH.get():
            # Symmetric memory leaves and re-enters the shared pool by its id in mid-capture, and
            # some runners capture into it without the adapter: it must be ours from the start.
            self.kept.add(GRAPHS)
            if get_global_graph_memory_pool() is None:
                set_global_graph_memory_pool(torch_memory_saver.graph_pool(GRAPHS))
        return memory

    def configure_subprocess(self) -> AbstractContextManager[None]:
        return nullcontext()

    def region(self, tag: str, enable_cpu_backup: bool = False) -> AbstractContextManager[Any]:
        _ = self.memory
        place = settings.BACKUP.get() if enable_cpu_backup else None
        if tag == WEIGHTS and self.keeps_target is None:  # The target model is loaded first.
            self.keeps_target = enable_cpu_backup
        if place:
            self.kept.add(tag)
        return torch_memory_saver.region(
            tag=tag, enable_cpu_backup=place == "host", enable_disk_backup=place == "disk"
        )

    def cuda_graph(self, **options: Any) -> AbstractContextManager[Any]:
        return torch_memory_saver.cuda_graph(**options)

    def disable(self) -> AbstractContextManager[Any]:
        return torch_memory_saver.disable()

    def pause(self, tag: str) -> None:
        if self._collected is None:
            self.memory.release(Release(backups_of([tag])))
        else:
            self._collected.append(tag)

    def resume(self, tag: str) -> None:
        self.memory.resume([tag])

    @contextmanager
    def collecting_pauses(self) -> Iterator[list[str]]:
        """Inside, `pause` only adds its tag to the list."""
        self._collected = []
        try:
            yield self._collected
        finally:
            self._collected = None


def backups_of(tags: Iterable[str]) -> dict[str, str | None]:
    # Replays read constants from the graph pool, whichever runner captured into it.
    return {tag: settings.BACKUP.get() if tag == GRAPHS else None for tag in tags}
