"""Stands in for vLLM's `CuMemAllocator.instance`, for the worker and for trainers alike."""

import gc
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm import device_allocator

from tms_integrations import _memory, settings, torch_memory_saver
from tms_integrations._engines.plugin.memory import EngineMemory
from tms_integrations._engines.plugin.parameters import discardable_ranges

WEIGHTS = "weights"
KV_CACHE = "kv_cache"
GRAPHS = "cudagraph"
_DEFAULT = "default"


class Allocator:
    """vLLM's allocator interface over our saver. It pauses only the tags that vLLM has used."""

    def __init__(self, memory: EngineMemory) -> None:
        self.memory = memory
        self._backups: dict[str, str] = {}  # Every tag, with the choice at its last sleep.
        self._shut_down = False

    @property
    def tags(self) -> list[str]:
        return list(self._backups)

    @contextmanager
    def use_memory_pool(self, tag: str | None = None) -> Iterator[None]:
        tag = _DEFAULT if tag is None else tag
        with torch_memory_saver.region(tag=tag):
            self._backups.setdefault(tag, "none")
            yield

    @contextmanager
    def cudagraph_pool(self) -> Iterator[Any]:
        pool = torch_memory_saver.graph_pool(GRAPHS)
        self._backups.setdefault(GRAPHS, "none")
        yield pool

    def sleep(
        self, offload_tags: Iterable[str] | str | None = None, discardable: Collection[int] = ()
    ) -> None:
        """Release every tag, keeping `offload_tags` but for the weights at `discardable`."""
        kept = _names(_DEFAULT if offload_tags is None else offload_tags)
        place = settings.BACKUP.get()
        gc.collect()
        self._release(
            {tag: place if tag in kept else "none" for tag in self._backups},
            discardable_ranges(WEIGHTS, discardable),
        )

    def discard(self, tags: Iterable[str] | str) -> None:
        self._release({tag: "none" for tag in _names(tags) if tag in self._backups})

    def wake_up(self, tags: Iterable[str] | str | None = None) -> list[str]:
        """Resume `tags`, and those that vLLM restores at any wake. Returns what was asleep."""
        asked = self.tags if tags is None else _names(tags)
        # Releases without this list wake exactly what is asked for.
        deferrable = getattr(device_allocator, "DEFERRABLE_TAGS", self._backups)
        due = [tag for tag in self._backups if tag in asked or tag not in deferrable]
        if any(_memory.is_paused(tag) for tag in due):
            gc.collect()
        return self.memory.resume(due)

    def undo_wake_up(self, tags: Iterable[str]) -> None:
        """Put tags that `wake_up` returned back as they were."""
        self._release({tag: self._backups[tag] for tag in tags})

    def get_current_usage(self) -> int:
        return sum(segment.size for segment in _memory.segments() if segment.tag in self._backups)

    @property
    def pointer_to_data(self) -> dict[int, Any]:
        """A snapshot in vLLM's format. It holds no driver handles and no backups."""
        return {
            segment.address: device_allocator.AllocationData(
                handle=(segment.device, segment.size, segment.address, 0),
                tag=segment.tag,
                is_asleep=segment.paused,
            )
            for segment in _memory.segments()
            if segment.tag in self._backups
        }

    def release_pools(self) -> None:
        """Give back what the engine has dropped. vLLM calls this at shutdown."""
        self._shut_down = True
        gc.collect()
        _memory.trim(thorough=True)

    close = release_pools

    def reopen(self) -> None:
        """Get ready for another engine in this process, even if the last one ended asleep."""
        if self._shut_down:
            self.release_pools()
            self.wake_up()
            self._shut_down = False

    def _release(self, plan: dict[str, str], discard: list[tuple[int, int]] | None = None) -> None:
        for tag in self.memory.release(plan, discard or ()):
            self._backups[tag] = plan[tag]


def _names(tags: Iterable[str] | str) -> list[str]:
    return [tags] if isinstance(tags, str) else list(tags)
