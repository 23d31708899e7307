"""One pass over the trainer's weights, delivered to every replica by its transport."""

import logging
import time
from collections.abc import Iterable, Sequence

import torch

from tms_integrations._engines.client.protocol import EngineError
from tms_integrations.rlhf import _sources
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._replica import Recipients, Replica, on_each
from tms_integrations.rlhf._transports import TRANSPORTS

_logger = logging.getLogger("tms_integrations")


class Pusher:
    """A replica that fails drops out of the push, and the others go on."""

    def __init__(self, replicas: Sequence[Replica], options: Options) -> None:
        self._replicas = replicas
        self._dtype = options.dtype
        used = {replica.transport for replica in replicas}
        self._transports = {name: TRANSPORTS[name](options) for name in TRANSPORTS if name in used}
        self._shapes: dict[str, torch.Size] = {}

    def check_can_push(self, replica: Replica) -> None:
        if obstacle := self._transports[replica.transport].obstacle(replica.traits):
            raise EngineError(obstacle)

    def push(self, weights: _sources.Weights) -> dict[int, Exception]:
        """Returns the replicas' errors. An error of the source or of this process is raised."""
        start = time.perf_counter()
        failures: dict[int, Exception] = {}
        opened = []
        succeeded = False
        try:
            pairs = _sources.pairs_of(weights)
            sizes = _sources.sizes_of(pairs)
            for name, transport in self._transports.items():
                opened.append(transport)
                replicas = [replica for replica in self._replicas if replica.transport == name]
                transport.open(Recipients(replicas, failures), sizes)
            shapes, nbytes = self._stream(_sources.readable(pairs, self._shapes))
            for transport in opened:
                transport.finish(frozenset(shapes))
            succeeded = not failures
        finally:
            on_each(self._replicas, Replica.cancel_update)
            for transport in opened:
                transport.close(succeeded)
        if succeeded:
            self._shapes.update(shapes)
            seconds = time.perf_counter() - start
            _logger.info("pushed %d tensors, %d bytes, in %.3f s", len(shapes), nbytes, seconds)
        return failures

    def _stream(
        self, tensors: Iterable[tuple[str, torch.Tensor]]
    ) -> tuple[dict[str, torch.Size], int]:
        # The source is read to its end even if no replica is left, because the trainer's other
        # ranks wait for this one in their gathers.
        shapes, total = {}, 0
        for name, tensor in tensors:
            # One-byte floats are quantized weights, which a cast would make meaningless.
            castable = tensor.is_floating_point() and tensor.element_size() > 1
            dtype = self._dtype if self._dtype and castable else tensor.dtype
            for transport in self._transports.values():
                transport.add(name, tensor, dtype)
            shapes[name] = tensor.shape
            total += tensor.numel() * dtype.itemsize
            del tensor  # A gathered tensor is freed before the next one is gathered.
        return shapes, total
