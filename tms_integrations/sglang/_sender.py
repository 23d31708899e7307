"""The trainer's end of SGLang's NCCL weight update, which needs no SGLang."""

import contextlib
import datetime
import socket
from collections.abc import Iterator, Sequence

import torch

from tms_integrations._engines.client.protocol import PROBE, EngineError, Entry, Group
from tms_integrations._torch import broadcasts
from tms_integrations.sglang import _buckets

GIVEN_UP = "tms-integrations: given up"  # The first member to leave sets this key in the store.


class Sender:
    """Without the plugin, the ranks connect only at the first bucket."""

    def __init__(self, listener: socket.socket, group: Group, device: torch.device, timeout: float):
        self._device = device
        self._stream = broadcasts.new_stream(device)
        limit = datetime.timedelta(seconds=timeout)
        store = torch.distributed.TCPStore(
            group.address,
            group.port,
            group.size,
            is_master=True,
            timeout=limit,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self._store: torch.distributed.Store | None = store
        # SGLang puts the group's name in front of the keys, and torch then does so again.
        named = torch.distributed.PrefixStore(group.name, store)
        self._channel = broadcasts.Channel(
            lambda: broadcasts.first_rank_of(
                named, group.name, group.size, _buckets.BACKEND, limit
            ),
            device,
            timeout,
        )

    def connect(self) -> None:
        """There is nothing to wait for but the reply to the join."""

    def send(self, entries: Sequence[Entry], buffer: torch.Tensor) -> None:
        with self._own_stream():
            data = _without_gaps(entries, buffer)
        self._broadcast(data)

    def close(self) -> None:
        store, self._store = self._store, None
        if store is not None:
            with contextlib.suppress(RuntimeError):
                store.set(GIVEN_UP, "")
        self._channel.close()

    def _broadcast(self, data: torch.Tensor) -> None:
        try:
            self._channel.broadcast(data)
        except RuntimeError as error:
            self.close()
            raise EngineError(f"the NCCL broadcast to SGLang failed: {error}") from None

    @contextlib.contextmanager
    def _own_stream(self) -> Iterator[None]:
        """The trainer is filling its next bucket on the default stream."""
        with broadcasts.on_stream(self._stream):
            yield
        if self._stream is not None:
            self._stream.synchronize()


class ProbingSender(Sender):
    """The plugin takes the probe when a rank joins, which shows that NCCL really connects."""

    def connect(self) -> None:
        with self._own_stream():
            probe = torch.tensor(list(PROBE), dtype=torch.uint8).to(self._device)
        self._broadcast(probe)


def _without_gaps(entries: Sequence[Entry], buffer: torch.Tensor) -> torch.Tensor:
    """The entries as SGLang lays them out. This copies them only if they lie otherwise."""
    packed, end = [], 0
    for entry in _buckets.in_broadcast_order(entries):
        packed.append((end, entry))
        end += entry.nbytes
    if all(start == entry.offset for start, entry in packed):
        return buffer[:end]
    data = buffer.new_empty(end)
    for start, entry in packed:
        data[start : start + entry.nbytes].copy_(buffer[entry.offset : entry.offset + entry.nbytes])
    return data
