"""What SGLang gets from `TorchMemorySaverAdapter.create(enable=True)`."""

import functools
import importlib
import logging
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from sglang.srt.constants import GPU_MEMORY_ALL_TYPES
from sglang.srt.constants import GPU_MEMORY_TYPE_CUDA_GRAPH as GRAPHS
from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS as WEIGHTS
from sglang.srt.environ import envs

from tms_integrations import _memory, settings, torch_memory_saver
from tms_integrations._engines.plugin.memory import EngineMemory, Release
from tms_integrations.sglang._ranks import own_rank
from tms_integrations.sglang._releases import Features


class Adapter:
    """SGLang's adapter interface over our saver. In the launcher, it is never used."""

    enabled = True

    def __init__(self, engine: str, features: Features, logger: logging.Logger) -> None:
        self._engine = engine
        self._graph_pools = importlib.import_module(features.graph_pool_module)
        self._logger = logger
        self.dp_rank = 0
        self._is_set_up = False
        self._collected: list[str] | None = None
        self.kept: set[str] = set()  # the tags of which at least one region has a backup
        self.keeps_target: bool | None = None

    @functools.cached_property
    def memory(self) -> EngineMemory:
        """Made once the scheduler has started, and has set `dp_rank`."""
        return EngineMemory(self._engine, f"dp{self.dp_rank}-rank{own_rank()}", self._logger)

    def _set_up(self) -> None:
        """Call at the first region, when the scheduler has its device."""
        for option in settings.OPTIONS:
            option.get()  # A mistyped variable should stop the launch before the model is loaded.
        _memory.declare(*GPU_MEMORY_ALL_TYPES)
        if envs.SGLANG_MEMORY_SAVER_CUDA_GRAPH.get():
            # Symmetric memory leaves and re-enters the shared pool by its id in mid-capture, and
            # some runners capture into it without the adapter: it must be ours from the start.
            self.kept.add(GRAPHS)
            if self._graph_pools.get_global_graph_memory_pool() is None:
                pool = torch_memory_saver.graph_pool(GRAPHS)
                self._graph_pools.set_global_graph_memory_pool(pool)
        self._is_set_up = True

    def configure_subprocess(self) -> AbstractContextManager[None]:
        return nullcontext()

    def region(self, tag: str, enable_cpu_backup: bool = False) -> AbstractContextManager[Any]:
        if not self._is_set_up:
            self._set_up()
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
