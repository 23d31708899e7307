"""Gives torch back the cache that a pause took from it, while the trainer is on its way in.

A step that starts with an empty cache waits for hundreds of cudaMalloc calls. During a resume the
host only waits for the link, so it can make those calls then.
"""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from tms_integrations._torch import allocator

_SPARE_BYTES = 2**30


class StepCache:
    """The unused segments that torch held after the trainer's last step."""

    def __init__(self) -> None:
        self.stepped = False  # since the last look at the cache
        self._sizes: list[int] = []
        self._reserved = 0  # at that look
        self._stream: torch.cuda.Stream | None = None  # None unless a refill is due

    def remember(self) -> None:
        """Call before the cache is freed. A trainer that took no step gets no refill."""
        if not self.stepped:
            return
        stream = self._stream = torch.cuda.current_stream()
        self.stepped, reserved = False, allocator.counters(stream.device.index).reserved_bytes
        if reserved != self._reserved:  # a snapshot takes milliseconds
            self._reserved = reserved
            self._sizes = [
                one["total_size"]
                for one in allocator.segments()
                if (one["device"], one["stream"]) == (stream.device.index, stream.cuda_stream)
                and one["segment_type"] == "large"
                and not (one["active_size"] or any(one["segment_pool_id"]))
            ]

    def is_due(self, state_bytes: int) -> bool:
        """Whether there is a cache to give back, and ample room for it beside the trainer."""
        if self._stream is None or not self._sizes:
            return False
        needed = sum(self._sizes) + 1.1 * state_bytes + _SPARE_BYTES
        return bool(torch.cuda.mem_get_info(self._stream.device)[0] >= needed)

    @contextlib.contextmanager
    def refilling(self) -> Iterator[None]:
        """The blocks are held until the end, because a resume frees what is only cached."""
        due, self._stream = self._stream, None
        blocks: list[torch.Tensor] = []

        def allocate(stream: torch.cuda.Stream) -> None:
            torch.cuda.set_device(stream.device)  # so that no context is made on the first GPU
            torch.cuda.set_stream(stream)
            with contextlib.suppress(torch.OutOfMemoryError):
                for size in self._sizes:
                    blocks.append(torch.empty(size, dtype=torch.uint8, device=stream.device))

        try:
            with ThreadPoolExecutor(1, "tms-cache") as thread:
                if due is not None:
                    thread.submit(allocate, due)
                yield
        finally:
            blocks.clear()
