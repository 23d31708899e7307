"""What a worker measures for the `Idler`, and how its profiling stands a neighbour's end."""

from collections.abc import Callable
from typing import Any

import torch

from tms_integrations import _memory
from tms_integrations._engines.plugin import patching
from tms_integrations._engines.plugin.idle import Footprint
from tms_integrations._engines.plugin.memory import EngineMemory
from tms_integrations.vllm import _targets


class IdleWorker:
    """The hooks of `_targets.ON_IDLE_WORKER` and `_targets.SNAPSHOT`."""

    def __init__(self, worker: Any, memory: EngineMemory) -> None:
        self.memory = memory
        self._worker = worker
        self._held_at_start = 0
        self._headroom = 0
        self._profiling = False
        patching.apply(_targets.ON_IDLE_WORKER, self, worker)
        patching.apply(_targets.SNAPSHOT, self)

    def footprint(self) -> Footprint:
        return self.memory.footprint(self._headroom)

    def profile(self, original: Callable[[], int]) -> int:
        self._profiling = True
        try:
            available = original()
        finally:
            self._profiling = False
        self._headroom = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        return available

    def measure(self, original: Callable[[Any], None], snapshot: Any) -> None:
        """vLLM takes the fall in free memory for its own use, and asserts that there is one.

        Neighbours that take turns keep still meanwhile, but any process may end. So the fall counts
        as no less than what torch has taken, or the KV cache would also get too large.
        """
        original(snapshot)
        first = getattr(self._worker, "init_snapshot", None)
        if first is None:
            self._held_at_start = _held_by_torch()
        elif self._profiling:
            most = first.free_memory - max(0, _held_by_torch() - self._held_at_start)
            excess = max(0, snapshot.free_memory - most)
            snapshot.free_memory -= excess
            snapshot.cuda_memory += excess
            snapshot.non_torch_memory += excess


def _held_by_torch() -> int:
    stats = _memory.stats()
    return stats.untagged_bytes + sum(tag.device_bytes for tag in stats.values())
