"""`check_input_liveness`: what a graph uses from outside must still be there at each replay."""

import weakref
from collections import Counter

import torch

from tms_integrations import _memory
from tms_integrations._base.sites import UNKNOWN, caller
from tms_integrations._guards.watcher import StorageWatcher
from tms_integrations._torch import allocator
from tms_integrations._torch.tensors import storages_in
from tms_integrations.errors import MemorySaverError, PausedMemoryError

_LISTED = 5


class _Input:
    """One storage as the graph recorded it. Views share it, so any of them keeps it alive."""

    def __init__(self, storage: torch.UntypedStorage, operation: str) -> None:
        self.address = storage.data_ptr()
        self.nbytes = storage.nbytes()
        self.first_use = f"{operation} at {caller()}"
        # The callback writes to a list, because a reference to `self` would make a cycle.
        self._freed_at = freed_at = [UNKNOWN]
        self._storage = weakref.ref(storage, lambda _: freed_at.append(caller()))

    def fault(self) -> tuple[str, str] | None:
        """Return the kind of fault and its description, or None if a replay is safe."""
        storage = self._storage()
        if storage is None:
            return "freed", f"freed at {self._freed_at[-1]}"
        if storage.data_ptr() != self.address or storage.nbytes() < self.nbytes:
            return "moved", f"resized to {storage.nbytes()} bytes at {storage.data_ptr():#x}"
        segment = _memory.segment_at(self.address) if _memory.any_paused() else None
        if segment and segment.paused:
            return "paused", f"paused with tag {segment.tag!r} at {_memory.pause_site(segment.tag)}"
        return None


class InputRecorder(StorageWatcher):
    """Entered just inside a capture into `pool_id`; `check()` goes before each replay."""

    def __init__(self, pool_id: tuple[int, int]) -> None:
        super().__init__()
        self._pool_id = pool_id
        self._inputs: list[_Input] = []
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def touch(self, operation: str, storage: torch.UntypedStorage) -> None:
        if storage not in self._seen:
            self._seen.add(storage)
            # A graph keeps no address of pageable memory: CPU scalars are captured by value.
            if storage.device.type == "cuda" or storage.is_pinned():
                self._inputs.append(_Input(storage, operation))

    def created(self, result: object) -> None:
        self._seen.update(storages_in(result))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        # The pool outlives its tensors, so an earlier graph's output may be freed safely.
        pool = [
            range(segment["address"], segment["address"] + segment["total_size"])
            for segment in allocator.segments(self._pool_id)
        ]
        self._inputs = [
            each for each in self._inputs if not any(each.address in segment for segment in pool)
        ]
        self._seen.clear()

    def check(self) -> None:
        faults = [(each, fault) for each in self._inputs if (fault := each.fault())]
        if not faults:
            return
        counts = Counter(kind for _, (kind, _) in faults)
        summary = ", ".join(f"{count} {kind}" for kind, count in counts.items())
        lines = [
            f"cannot replay the CUDA graph: {len(faults)} of its {len(self._inputs)} inputs "
            f"{'is' if len(faults) == 1 else 'are'} gone ({summary})"
        ]
        for each, (_, description) in faults[:_LISTED]:
            lines.append(f"  {each.address:#x} ({each.nbytes} bytes)")
            lines.append(f"    first used by {each.first_use}")
            lines.append(f"    {description}")
        if len(faults) > _LISTED:
            lines.append(f"  and {len(faults) - _LISTED} more")
        lines.append(f"The replay was called at {caller()}.")
        if set(counts) == {"paused"}:
            raise PausedMemoryError("\n".join([*lines, "Resume the paused tags first."]))
        remedy = "Capture the graph again, and keep its inputs alive and at their size."
        raise MemorySaverError("\n".join([*lines, remedy]))
