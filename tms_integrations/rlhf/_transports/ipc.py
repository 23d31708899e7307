"""Sends weights by CUDA IPC, one bucket after another, through a reused GPU buffer."""

from collections.abc import Collection, Sequence

import torch

from tms_integrations._engines.client.protocol import Bucket, Entry, Traits
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._replica import Recipients, Replica
from tms_integrations.rlhf._transports import buffers

_ALIGNMENT = 256
# torch frees a storage's handles by recursion, so thousands of them would overflow the stack.
_MOST_ENTRIES = 512


class IpcTransport:
    """One buffer serves a whole push. Another is made only while an engine still reads the first.

    A tensor larger than a bucket makes the buffer grow to its size.
    """

    def __init__(self, options: Options) -> None:
        self._limit = options.bucket_bytes
        self._buffers: list[buffers.Buffer] = []  # the last is being filled
        self._stranded: list[buffers.Buffer] = []  # lent in a push that failed
        self._entries: list[Entry] = []
        self._used = 0

    def obstacle(self, traits: Traits) -> str | None:
        return traits.ipc_obstacle

    def open(self, recipients: Recipients, sizes: Sequence[int] | None) -> None:
        self._recipients = recipients
        self._device = buffers.default_device()
        total = self._limit if sizes is None else sum(map(_aligned, sizes))
        self._buffer_bytes = max(min(self._limit, total), _ALIGNMENT)

    def add(self, name: str, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        nbytes = tensor.numel() * dtype.itemsize
        if self._used + nbytes > self._buffer_bytes or len(self._entries) == _MOST_ENTRIES:
            self._send_bucket()
        if not self._recipients.live:
            return
        entry = Entry(name, dtype, tuple(tensor.shape), self._used)
        if not self._entries:
            self._choose_buffer(max(self._buffer_bytes, _aligned(entry.nbytes)))
        place = self._buffers[-1].bytes[entry.offset : entry.offset + entry.nbytes]
        place.view(dtype).view(entry.shape).copy_(tensor)
        if tensor.is_cpu or tensor.device != self._device:
            buffers.wait_for_copies(self._device)
        self._entries.append(entry)
        self._used = _aligned(entry.offset + entry.nbytes)

    def finish(self, names: Collection[str], version: int) -> None:
        self._send_bucket()
        self._recipients.attempt(lambda replica: replica.end_update(names, version))

    def _send_bucket(self) -> None:
        if not self._entries:
            return
        # A handle that is never opened keeps its buffer alive, so the engines get ready first.
        self._recipients.attempt(Replica.begin_update)
        buckets = {replica: self._bucket_for(replica.traits) for replica in self._recipients.live}
        self._recipients.attempt(lambda replica: replica.load(buckets[replica]))
        self._next_bucket()

    def _bucket_for(self, traits: Traits) -> Bucket:
        """The filled bucket, with handles for one replica."""
        buffers.wait_for_copies(self._device)
        count = len(self._entries) if traits.handle_per_tensor else 1
        return Bucket(
            entries=tuple(self._entries),
            handles=[self._buffers[-1].lend(count) for _ in range(traits.ranks)],
            gpu=buffers.gpu_uuid(self._device),
            host_gpus=buffers.host_gpu_uuids(),
        )

    def _next_bucket(self) -> None:
        for buffer in self._buffers:
            buffer.recall()
        self._entries.clear()
        self._used = 0

    def close(self, succeeded: bool) -> None:
        """Give the memory back.

        After a failure, an engine that did not answer may yet read its bucket, or may never open
        it. That buffer is freed when a later push has succeeded.
        """
        self._next_bucket()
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
        self._buffers.append(buffers.Buffer(nbytes, self._device))

    def _free_idle(self, keep: list[buffers.Buffer]) -> None:
        for buffer in self._buffers:
            if buffer not in keep:
                buffer.free()
        self._buffers = list(keep)
        torch.cuda.empty_cache()


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
