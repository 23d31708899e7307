"""Brings the values of paused GPU tensors from their backup to ordinary GPU memory.

The GPU unpacks them, at the link's speed, where the host would take many times as long.
"""

import collections
import dataclasses
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from tms_integrations._memory import backups, tags
from tms_integrations._native import abi, registry, transfers
from tms_integrations._torch import modes

_BATCH_CHUNKS = 256  # 512 MiB. A larger tensor is a batch of its own.
_BATCHES_AHEAD = 3


@dataclasses.dataclass
class _Batch:
    """Tensors of one tag and one GPU, which travel together."""

    tag: str
    device: torch.device
    tensors: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)  # unread, by id
    chunks: set[int] = dataclasses.field(default_factory=set)
    offsets: dict[int, int] = dataclasses.field(default_factory=dict)  # of each chunk in `buffer`
    buffer: torch.Tensor | None = None
    arrival: "Future[bool] | None" = None


class Uploader:
    """Reads planned tensors ahead of their use, and any others on demand.

    It needs only their addresses and shapes, so it goes round the slow guard of offloaded tensors.
    """

    def __init__(self) -> None:
        self._batches: collections.deque[_Batch] = collections.deque()
        self._thread = ThreadPoolExecutor(1, "tms-upload")
        self._staging: dict[torch.device, torch.Tensor] = {}

    def plan(self, tensors: Iterable[torch.Tensor]) -> None:
        """Say which tensors will be read next, and in which order."""
        with modes.no_subclass_torch_function():
            self._batches.extend(_batches(tensors))
        self._read_ahead()

    def read(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The values on the tensor's GPU. None if it is active, has no backup or finds no room.

        Drop the result before the next call, after using it on the current stream.
        """
        while self._batches and not self._batches[0].tensors:
            self._batches.popleft()
        with modes.no_subclass_torch_function():
            if self._batches and id(tensor) in self._batches[0].tensors:
                self._read_ahead()
                return self._take(self._batches[0], tensor)
            for batch in _batches([tensor]):
                self._start(batch, len(batch.chunks))
                return self._take(batch, tensor)
        return None

    def close(self) -> None:
        """Wait for what is on its way, and give the GPU memory back."""
        self._thread.shutdown(cancel_futures=True)
        self._batches.clear()
        if self._staging:
            self._staging.clear()
            torch.cuda.empty_cache()

    def _read_ahead(self) -> None:
        for index in range(min(len(self._batches), 1 + _BATCHES_AHEAD)):
            batch = self._batches[index]
            # Buffers of one size can be used again.
            chunks = max(len(batch.chunks), _BATCH_CHUNKS if len(self._batches) > 1 else 0)
            if batch.arrival is None and not self._start(batch, chunks):
                return

    def _start(self, batch: _Batch, chunks: int) -> bool:
        """Returns False if the GPU has no room."""
        device = batch.device
        try:
            if device not in self._staging:
                self._staging[device] = _spare_bytes(abi.STAGING_BYTES, device)
            batch.buffer = _spare_bytes(chunks * abi.CHUNK_BYTES, device)
        except torch.OutOfMemoryError:
            return False
        # torch may have given us memory that work on this stream has yet to read.
        torch.cuda.current_stream(device).synchronize()
        in_order = sorted(batch.chunks)
        batch.offsets = {chunk: index * abi.CHUNK_BYTES for index, chunk in enumerate(in_order)}
        job = batch.tag, in_order, batch.buffer, self._staging[device]
        batch.arrival = self._thread.submit(_upload, *job)
        return True

    def _take(self, batch: _Batch, tensor: torch.Tensor) -> torch.Tensor | None:
        del batch.tensors[id(tensor)]
        if batch.buffer is None or batch.arrival is None or not batch.arrival.result():
            return None
        within = tensor.data_ptr() % abi.CHUNK_BYTES
        start = batch.offsets[tensor.data_ptr() - within] + within
        return backups.shaped_like(tensor, batch.buffer[start : start + backups.reach(tensor)])


def _upload(tag: str, chunks: list[int], buffer: torch.Tensor, staging: torch.Tensor) -> bool:
    """Takes tensors, not addresses, so that they live until the copy has ended."""
    return transfers.upload_backup(tag, chunks, buffer.data_ptr(), staging.data_ptr())


def _spare_bytes(nbytes: int, device: torch.device) -> torch.Tensor:
    """Leaves as much again free, for the caller's use of the values."""
    if torch.cuda.mem_get_info(device)[0] < 2 * nbytes:
        raise torch.OutOfMemoryError
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def _batches(tensors: Iterable[torch.Tensor]) -> list[_Batch]:
    """Leaves out the tensors that are not paused on a GPU."""
    batches: list[_Batch] = []
    for tensor in tensors if tags.any_paused() else ():
        address = tensor.data_ptr() if tensor.is_cuda and tensor.numel() else 0
        segment = registry.segment_at(address)
        if segment is None or not segment.paused:
            continue
        first = address - address % abi.CHUNK_BYTES
        chunks = set(range(first, address + backups.reach(tensor), abi.CHUNK_BYTES))
        last = batches[-1] if batches else None
        if (
            last is None
            or (last.tag, last.device) != (segment.tag, tensor.device)
            or len(last.chunks) + len(chunks - last.chunks) > _BATCH_CHUNKS
        ):
            batches.append(_Batch(segment.tag, tensor.device))
        batches[-1].tensors[id(tensor)] = tensor
        batches[-1].chunks |= chunks
    return batches
