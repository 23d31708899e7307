"""Cuts a push into buckets on the GPU, for the transports that send those."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

import torch

from tms_integrations._engines.client.protocol import Entry
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._replica import Recipients
from tms_integrations.rlhf._transports import buffers

NO_GPU = "the trainer's process has no GPU"
_ALIGNMENT = 256


class BucketTransport(ABC):
    """A tensor that is larger than a bucket gets a bucket of its size."""

    _device: torch.device  # `prepare` sets it
    # torch frees a storage's handles by recursion, so thousands of them would overflow the stack.
    _most_entries: int | None = 512

    def __init__(self, options: Options) -> None:
        self._options = options
        self._entries: list[Entry] = []
        self._used = 0

    @abstractmethod
    def _is_needed(self) -> bool:
        """Whether anyone still waits for buckets."""

    @abstractmethod
    def _free_buffer(self, nbytes: int) -> buffers.Buffer:
        """A buffer of at least this size that nobody reads."""

    @abstractmethod
    def _send(self, entries: Sequence[Entry], buffer: buffers.Buffer) -> None: ...

    @abstractmethod
    def wait(self) -> None: ...

    def open(self, recipients: Recipients, sizes: Sequence[int] | None) -> None:
        self._recipients, self._entries, self._used = recipients, [], 0
        limit = self._options.bucket_bytes
        total = limit if sizes is None else sum(map(_aligned, sizes))
        self._bucket_bytes = max(min(limit, total), _ALIGNMENT)

    def add(self, name: str, tensor: torch.Tensor) -> None:
        dtype = self._options.dtype_for(tensor)
        nbytes = tensor.numel() * dtype.itemsize
        if self._used + nbytes > self._bucket_bytes or len(self._entries) == self._most_entries:
            self._flush()
        if not self._is_needed():
            return
        entry = Entry(name, dtype, tuple(tensor.shape), self._used)
        if not self._entries:
            self._buffer = self._free_buffer(max(self._bucket_bytes, _aligned(nbytes)))
        place = self._buffer.bytes[entry.offset : entry.offset + nbytes]
        place.view(dtype).view(entry.shape).copy_(tensor)
        if tensor.is_cpu or tensor.device != self._device:
            buffers.wait_for_copies(self._device)
        self._entries.append(entry)
        self._used = _aligned(entry.offset + nbytes)

    def finish(self, names: Collection[str], version: int) -> None:
        self._flush()
        self.wait()
        self._recipients.attempt(lambda replica: replica.end_update(names, version))

    def _flush(self) -> None:
        if self._entries:
            entries, self._entries, self._used = tuple(self._entries), [], 0
            buffers.wait_for_copies(self._device)
            self._send(entries, self._buffer)
            del self._buffer


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
