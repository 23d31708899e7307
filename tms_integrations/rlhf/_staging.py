"""Packs tensors into a reused GPU buffer, one bucket after another."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tms_integrations._engines.client import Bucket, Entry, Traits
from tms_integrations.rlhf import _buffers

_ALIGNMENT = 256
# torch chains a storage's handles, and frees the chain by recursion.
_MOST_ENTRIES = 512


class Staging:
    """One buffer serves a whole push. Another is made only while an engine still reads the first.

    A tensor larger than a bucket makes the buffer grow to its size.
    """

    def __init__(self, bucket_bytes: int) -> None:
        self._limit = bucket_bytes
        self._buffer_bytes = bucket_bytes
        self._buffers: list[_buffers.Buffer] = []  # the last is being filled
        self._stranded: list[_buffers.Buffer] = []  # lent in a push that failed
        self._entries: list[Entry] = []
        self._used = 0

    def open(self, sizes: Sequence[int] | None) -> None:
        """Start a push. Known `sizes` spare a small model a large buffer."""
        self._device = _buffers.default_device()
        total = self._limit if sizes is None else sum(map(_aligned, sizes))
        self._buffer_bytes = max(min(self._limit, total), _ALIGNMENT)

    @property
    def empty(self) -> bool:
        return not self._entries

    def has_room(self, nbytes: int) -> bool:
        fits = self._used + nbytes <= self._buffer_bytes and len(self._entries) < _MOST_ENTRIES
        return fits or self.empty

    def add(self, name: str, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        """Copies at once, because the source may reuse the tensor for its next item."""
        entry = Entry(name, dtype, tuple(tensor.shape), self._used)
        if self.empty:
            self._choose_buffer(max(self._buffer_bytes, _aligned(entry.nbytes)))
        place = self._buffers[-1].bytes[entry.offset : entry.offset + entry.nbytes]
        place.view(dtype).view(entry.shape).copy_(tensor)
        if tensor.is_cpu or tensor.device != self._device:
            _buffers.wait_for_copies(self._device)
        self._entries.append(entry)
        self._used = _aligned(entry.offset + entry.nbytes)

    def bucket_for(self, traits: Traits) -> Bucket:
        """The filled bucket, with handles for one replica."""
        _buffers.wait_for_copies(self._device)
        count = len(self._entries) if traits.handle_per_tensor else 1
        return Bucket(
            entries=tuple(self._entries),
            handles=[self._buffers[-1].lend(count) for _ in range(traits.ranks)],
            gpu=_buffers.gpu_uuid(self._device),
            host_gpus=_buffers.host_gpu_uuids(),
        )

    def next_bucket(self) -> None:
        for buffer in self._buffers:
            buffer.recall()
        self._entries.clear()
        self._used = 0

    def close(self, succeeded: bool) -> None:
        """Give the memory back.

        After a failure, an engine that did not answer may yet read its bucket, or may never open
        it. That buffer waits until a later push has gone through.
        """
        self.next_bucket()
        if succeeded:
            while self._stranded:
                self._stranded.pop().free()
        lent = [buffer for buffer in self._buffers if buffer.on_loan()]
        self._free_idle(keep=lent)
        # After a success, torch frees what is still lent once the engine drops its view.
        self._stranded += [] if succeeded else lent
        self._buffers.clear()

    def _choose_buffer(self, nbytes: int) -> None:
        lent = [buffer for buffer in self._buffers if buffer.on_loan()]
        for buffer in self._buffers:
            if buffer not in lent and buffer.nbytes >= nbytes:
                self._buffers.remove(buffer)
                self._buffers.append(buffer)
                return
        self._free_idle(keep=lent)
        self._buffers.append(_buffers.Buffer(nbytes, self._device))

    def _free_idle(self, keep: list[_buffers.Buffer]) -> None:
        for buffer in self._buffers:
            if buffer not in keep:
                buffer.free()
        self._buffers = list(keep)
        torch.cuda.empty_cache()


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
