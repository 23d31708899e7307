"""The transports for an adapter. Each delivers all of it in one call, and commits nothing."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from tms_integrations._engines.client import sources
from tms_integrations._engines.client.protocol import (
    PROBE,
    Adapter,
    Bucket,
    EngineError,
    Entry,
    Traits,
)
from tms_integrations.rlhf._crew import Crew
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._replica import Replica, on_each
from tms_integrations.rlhf._transports import buffers
from tms_integrations.rlhf._transports.buckets import NO_GPU
from tms_integrations.rlhf._transports.disk import NO_FOLDER, DiskTransport
from tms_integrations.rlhf._transports.ipc import IpcTransport


class AdapterByIpc(IpcTransport):
    """The plugin opens the bucket itself, so the engine needs no setting for CUDA IPC."""

    _most_entries = None

    def obstacle(self, traits: Traits) -> str | None:
        return None if buffers.default_device() else NO_GPU

    def _read_probe(self, replica: Replica, bucket: Bucket) -> None:
        _read_probe(replica, sources.in_bucket(bucket))

    def _send(self, entries: Sequence[Entry], buffer: buffers.Buffer) -> None:
        def load(replica: Replica, bucket: Bucket) -> None:
            shapes = {entry.name: entry.shape for entry in entries}
            replica.set_adapter(Adapter.of(shapes, sources.in_bucket(bucket)))

        self._recipients.attempt(Replica.begin_adapter)
        self._lend(entries, buffer, lambda _: False, load)

    def finish(self, names: Collection[str], version: int) -> None:
        self._flush()


class AdapterByDisk(DiskTransport):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._tried: set[Replica] = set()

    def obstacle(self, traits: Traits) -> str | None:
        return None if self._options.checkpoint_dir else NO_FOLDER

    def prepare(self, replicas: Sequence[Replica], crew: Crew) -> dict[int, Exception]:
        new = [one for one in replicas if one not in self._tried]
        if not new:
            return {}
        try:
            self._folder.create()
            path = self._write("probe", {"probe": torch.tensor([*PROBE], dtype=torch.uint8)})
            errors = on_each(new, lambda one: _read_probe(one, sources.in_file(path)))
        finally:
            self._folder.remove()
        self._tried.update(one for one in new if one.index not in errors)
        return errors

    def finish(self, names: Collection[str], version: int) -> None:
        if self._recipients.live:
            source = sources.in_file(self._write("adapter", self._shard))
            shapes = {name: tensor.shape for name, tensor in self._shard.items()}
            self._recipients.attempt(Replica.begin_adapter)
            self._recipients.attempt(lambda one: one.set_adapter(Adapter.of(shapes, source)))


def _read_probe(replica: Replica, source: dict[str, Any]) -> None:
    if not all(replica.client.ask_ranks({"kind": "probe", "source": source})):
        raise EngineError("a rank read other bytes than the trainer wrote")
