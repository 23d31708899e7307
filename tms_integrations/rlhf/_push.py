"""One pass over the trainer's weights, delivered to every replica by its own route."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Sequence

import torch

from tms_integrations._engines.client import EngineError
from tms_integrations.rlhf import _checkpoint, _sources
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._replica import Replica, on_each
from tms_integrations.rlhf._staging import Staging

_logger = logging.getLogger("tms_integrations")


class Pusher:
    """A replica that fails drops out of the push, and the others go on."""

    def __init__(self, replicas: Sequence[Replica], options: Options) -> None:
        self._replicas = replicas
        self._bucket_bytes = options.bucket_bytes
        self._dtype = options.dtype
        self._checkpoint_dir = options.checkpoint_dir
        self._staging = Staging(options.bucket_bytes)
        self._shapes: dict[str, torch.Size] = {}
        self._failures: dict[int, Exception] = {}

    def check_can_push(self, replica: Replica) -> None:
        traits = replica.traits
        if obstacle := traits.disk_obstacle if replica.by_disk else traits.ipc_obstacle:
            raise EngineError(obstacle)
        if replica.by_disk and self._checkpoint_dir is None:
            raise EngineError(
                "it runs on another host: pass checkpoint_dir, a folder that both hosts see "
                "under the same path"
            )

    def push(self, weights: _sources.Weights) -> dict[int, Exception]:
        """Returns the replicas' errors. An error of the source or of this process is raised."""
        start = time.perf_counter()
        self._failures = {}
        checkpoint = None
        succeeded = False
        try:
            pairs = _sources.pairs_of(weights)
            sizes = _sources.sizes_of(pairs)
            if self._live(by_disk=False):
                self._staging.open(sizes)
            if self._live(by_disk=True) and self._checkpoint_dir:
                checkpoint = _checkpoint.Checkpoint(self._checkpoint_dir, self._bucket_bytes)
            shapes, nbytes = self._stream(_sources.readable(pairs, self._shapes), checkpoint)
            self._finish(shapes.keys(), checkpoint)
            succeeded = not self._failures
        finally:
            on_each(self._replicas, Replica.cancel_update)
            if checkpoint:
                checkpoint.remove()
            self._staging.close(succeeded)
        if succeeded:
            self._shapes.update(shapes)
            seconds = time.perf_counter() - start
            _logger.info("pushed %d tensors, %d bytes, in %.3f s", len(shapes), nbytes, seconds)
        return self._failures

    def _stream(
        self, tensors: Iterable[tuple[str, torch.Tensor]], checkpoint: _checkpoint.Checkpoint | None
    ) -> tuple[dict[str, torch.Size], int]:
        # The source is read to its end even if no replica is left: other ranks of the trainer
        # wait for this one in their gathers.
        shapes, total = {}, 0
        for name, tensor in tensors:
            # One-byte floats are quantized weights, which no cast would leave meaningful.
            castable = tensor.is_floating_point() and tensor.element_size() > 1
            dtype = self._dtype if self._dtype and castable else tensor.dtype
            nbytes = tensor.numel() * dtype.itemsize
            if not self._staging.has_room(nbytes):
                self._send_bucket()
            if self._live(by_disk=False):
                self._staging.add(name, tensor, dtype)
            if checkpoint:
                checkpoint.add(name, tensor, dtype)
            shapes[name] = tensor.shape
            total += nbytes
            del tensor  # a gathered one would otherwise stay while the next is made
        if not self._staging.empty:
            self._send_bucket()
        if checkpoint:
            checkpoint.flush()
        return shapes, total

    def _send_bucket(self) -> None:
        # A handle that is never opened strands its buffer, so make none before an engine is ready.
        self._attempt(self._live(by_disk=False), Replica.begin_update)
        replicas = self._live(by_disk=False)
        buckets = {replica: self._staging.bucket_for(replica.traits) for replica in replicas}
        self._attempt(replicas, lambda replica: replica.load(buckets[replica]))
        self._staging.next_bucket()

    def _finish(self, names: Iterable[str], checkpoint: _checkpoint.Checkpoint | None) -> None:
        pushed = frozenset(names)

        def finish(replica: Replica) -> None:
            if replica.by_disk and checkpoint:
                replica.reload(str(checkpoint.folder), pushed)
            else:
                replica.end_update(pushed)

        self._attempt(self._live(by_disk=False) + self._live(by_disk=True), finish)

    def _attempt(self, replicas: Sequence[Replica], work: Callable[[Replica], None]) -> None:
        self._failures.update(on_each(replicas, work))

    def _live(self, by_disk: bool) -> list[Replica]:
        return [r for r in self._replicas if r.by_disk == by_disk and r.index not in self._failures]
