"""Stands in for vLLM's `CuMemAllocator.instance`, for the worker and for trainers alike."""

import gc
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm import device_allocator

from tms_integrations import _memory, settings, torch_memory_saver
from tms_integrations._engines.plugin.memory import WEIGHTS, EngineMemory, Release
from tms_integrations._engines.plugin.parameters import address_of
from tms_integrations.vllm._models import WorkerModels
from tms_integrations.vllm._releases import Features

GRAPHS = "cudagraph"
KEPT_TAGS = frozenset({WEIGHTS, "runtime", GRAPHS})  # by vLLM's own sleep
_DEFAULT = "default"


class Allocator:
    """vLLM's allocator interface over our saver. It pauses only the tags that vLLM has used."""

    def __init__(self, memory: EngineMemory, features: Features) -> None:
        self.memory = memory
        self.features = features
        self.models: WorkerModels | None = None
        self.tags: list[str] = []
        self.sleeps = 0
        self.push_follows = False  # The next sleep may drop only what a push is sure to replace.
        self._shut_down = False

    @contextmanager
    def use_memory_pool(self, tag: str | None = None) -> Iterator[None]:
        tag = _DEFAULT if tag is None else tag
        with torch_memory_saver.region(tag=tag):
            self._add(tag)
            yield

    @contextmanager
    def cudagraph_pool(self) -> Iterator[Any]:
        pool = torch_memory_saver.graph_pool(GRAPHS)
        self._add(GRAPHS)
        yield pool

    def sleep(
        self, offload_tags: Iterable[str] | str | None = None, discardable: Collection[int] = ()
    ) -> None:
        """Release every tag, keeping `offload_tags` but for the weights at `discardable`."""
        gc.collect()
        kept = _names(_DEFAULT if offload_tags is None else offload_tags)
        self.memory.release(self.plan_sleep(kept, discardable))
        self.sleeps += 1
        self.push_follows = False

    def plan_sleep(self, kept: Collection[str], discardable: Collection[int]) -> Release:
        self.require_unshared("release")
        place = settings.BACKUP.get()
        backups = {tag: place if tag in kept else "none" for tag in self.tags}
        if self.models is None or WEIGHTS not in backups or (WEIGHTS in kept and not discardable):
            return Release(backups)
        # A pushed adapter's slots are in the tag, and are no parameters.
        if self.push_follows or self.memory.require_weights().adapter:
            backups[WEIGHTS] = place
        candidates = (
            self.models.replaceable() if self.push_follows else self.models.all_parameters()
        )
        dropped = {
            name: parameter
            for name, parameter in candidates.items()
            if WEIGHTS not in kept or address_of(parameter) in discardable
        }
        # A trainer that calls the allocator itself may name tensors that are no parameters.
        return Release(backups, dropped, () if self.push_follows else discardable)

    def discard(self, tags: Iterable[str] | str) -> None:
        backups = {tag: "none" for tag in _names(tags) if tag in self.tags}
        if WEIGHTS in backups:
            self.require_unshared("release")
        dropped = self.models.all_parameters() if self.models and WEIGHTS in backups else {}
        self.memory.release(Release(backups, dropped))
        self.memory.publish()  # vLLM may have released its extensible cache, and nothing of ours.

    def release_graphs(self) -> None:
        """Release them while the weights stay. Any wake brings them back."""
        if GRAPHS in self.tags:
            self.memory.release(Release({GRAPHS: settings.BACKUP.get()}))

    def require_unshared(self, action: str) -> None:
        if self.memory.weights:
            self.memory.weights.require_unshared(action)

    def wake_up(
        self, tags: Iterable[str] | str | None = None, timeout: float | None = None
    ) -> list[str]:
        """Resume `tags`, and those that vLLM restores at any wake. Returns what was asleep."""
        asked = self.tags if tags is None else _names(tags)
        wakes_more = self.features.wakes_runtime_with_any_tag
        deferrable = device_allocator.DEFERRABLE_TAGS if wakes_more else self.tags
        due = [tag for tag in self.tags if tag in asked or tag not in deferrable]
        if any(_memory.is_paused(tag) for tag in due):
            gc.collect()
        return self.memory.resume(due, timeout)

    def get_current_usage(self) -> int:
        return sum(map(_memory.size_bytes, self.tags))

    @property
    def pointer_to_data(self) -> dict[int, Any]:
        """A snapshot in vLLM's format. It holds no driver handles and no backups."""
        found = {}
        for segment in _memory.segments():
            if segment.tag in self.tags:
                handle = (segment.device, segment.size, segment.address, 0)
                found[segment.address] = device_allocator.AllocationData(handle, segment.tag)
                found[segment.address].is_asleep = segment.paused
        return found

    def release_pools(self) -> None:
        """Give back what the engine has dropped. vLLM calls this at shutdown."""
        self._shut_down = True
        self.models = self.memory.weights = None
        self.memory.count_outside_cache(lambda: (0, 0))
        gc.collect()
        _memory.trim(thorough=True)

    close = release_pools

    def reopen(self) -> None:
        """Get ready for another engine in this process, even if the last one ended asleep."""
        if self._shut_down:
            self.release_pools()
            self.wake_up()
            self._shut_down = False

    def _add(self, tag: str) -> None:
        if tag not in self.tags:
            self.tags.append(tag)


def _names(tags: Iterable[str] | str) -> list[str]:
    return [tags] if isinstance(tags, str) else list(tags)
