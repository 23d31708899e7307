"""One pass over the trainer's weights, delivered to every replica by its transport."""

import time
from collections.abc import Iterable, Sequence

import torch

from tms_integrations import _memory
from tms_integrations._base.log import logger
from tms_integrations._engines.client.protocol import EngineError
from tms_integrations.rlhf import _sources, _verdict
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._replica import Recipients, Replica, on_each
from tms_integrations.rlhf._transports import TRANSPORTS, Transport


class Pusher:
    """A replica that fails drops out of the push, and the others go on."""

    def __init__(self, replicas: Sequence[Replica], options: Options) -> None:
        self._replicas = replicas
        self._dtype = options.dtype
        used = {replica.transport for replica in replicas}
        self._transports = {name: TRANSPORTS[name](options) for name in TRANSPORTS if name in used}
        self._shapes: dict[str, torch.Size] = {}
        self.last_bytes = 0
        self._warned_of: set[frozenset[str]] = set()

    def check_can_push(self, replica: Replica) -> None:
        if obstacle := self._transports[replica.transport].obstacle(replica.traits):
            raise EngineError(obstacle)

    def push(
        self, weights: _sources.Weights, failures: dict[int, Exception]
    ) -> dict[int, Exception]:
        """Push to the replicas that are not in `failures`, and return it with their errors added.

        An error of the source or of this process is raised.
        """
        start = time.perf_counter()
        self.last_bytes = 0
        opened: list[Transport] = []
        succeeded, uploader = False, _memory.Uploader()
        try:
            pairs = _sources.pairs_of(weights, uploader)
            sizes = _sources.sizes_of(pairs)
            for name, transport in self._transports.items():
                opened.append(transport)
                replicas = [replica for replica in self._replicas if replica.transport == name]
                transport.open(Recipients(replicas, failures), sizes)
            shapes, nbytes = self._stream(_sources.readable(pairs, self._shapes, uploader))
            self.last_bytes = nbytes
            version = 1 + max((replica.weights_version for replica in self._replicas), default=0)
            for transport in opened:
                transport.finish(frozenset(shapes), version)
            succeeded = not failures
        finally:
            uploader.close()
            self._clean_up(opened, succeeded)
        self._warn_of_unused([r for r in self._replicas if r.index not in failures])
        if succeeded:
            self._shapes.update(shapes)
            seconds = time.perf_counter() - start
            logger.info("pushed %d tensors, %d bytes, in %.3f s", len(shapes), nbytes, seconds)
        return failures

    def _clean_up(self, transports: Sequence[Transport], succeeded: bool) -> None:
        try:
            # An engine that does not answer is left as it is, and the next push closes its update.
            if not succeeded:
                on_each([r for r in self._replicas if r.answers], Replica.cancel_update)
        finally:
            for transport in transports:
                transport.close(succeeded)

    def _warn_of_unused(self, replicas: Sequence[Replica]) -> None:
        unused = frozenset(name for replica in replicas for name in replica.unused_names)
        if unused and unused not in self._warned_of:
            self._warned_of.add(unused)
            logger.warning("%s", _verdict.describe_unused(unused))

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
