"""Frees torch's cache as a trainer leaves, and gives it back while the trainer is on its way in.

A step's cache has hundreds of segments, and each takes a call of cudaFree and of cudaMalloc. Those
are made while the host has something else to do, or is only waiting for the link.
"""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from tms_integrations import _memory
from tms_integrations._offload.side_job import SideJob, use_stream
from tms_integrations._torch import allocator

_SPARE_BYTES = 2**30


class StepCache:
    """The unused segments that torch held after the trainer's last step."""

    def __init__(self) -> None:
        self.stepped = False  # since the last look at the cache
        self._sizes: list[int] = []
        self._reserved = 0  # at that look
        self._stream: torch.cuda.Stream | None = None  # None unless a refill is due
        self._freeing = SideJob()

    def start_freeing(self) -> None:
        """Does nothing for a trainer that took no step, which also gets no refill."""
        if self.stepped:
            self._remember()
            self._freeing.start(_memory.trim, on_gpu=True)

    def finish_freeing(self) -> None:
        self._freeing.finish()

    def _remember(self) -> None:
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
        stream = self._stream  # read once, because a signal handler's resume may take it
        if stream is None or not self._sizes:
            return False
        needed = sum(self._sizes) + 1.1 * state_bytes + _SPARE_BYTES
        return bool(torch.cuda.mem_get_info(stream.device)[0] >= needed)

    @contextlib.contextmanager
    def refilled(self) -> Iterator[None]:
        """Allocate the segments, and hold them during the block, or a resume would free them."""
        due, self._stream = self._stream, None
        blocks: list[torch.Tensor] = []

        def allocate(stream: torch.cuda.Stream) -> None:
            use_stream(stream)
            with contextlib.suppress(torch.OutOfMemoryError):
                for size in self._sizes:
                    blocks.append(torch.empty(size, dtype=torch.uint8, device=stream.device))

        try:
            if due is not None:
                # A new thread is outside any region or pool that the caller has entered.
                with ThreadPoolExecutor(1, "tms-cache") as thread:
                    thread.submit(allocate, due)
            yield
        finally:
            blocks.clear()
