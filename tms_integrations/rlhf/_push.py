"""One pass over the trainer's weights, delivered to every replica by its transport."""

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from tms_integrations import _memory
from tms_integrations._base.log import logger
from tms_integrations.rlhf import _sharding, _sources, _verdict
from tms_integrations.rlhf._crew import Crew
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._replica import Recipients, Replica, on_each
from tms_integrations.rlhf._routes import Routes
from tms_integrations.rlhf._transports import Transport


class Pusher:
    """A replica that fails drops out of the push, and the others go on."""

    def __init__(self, replicas: Sequence[Replica], options: Options, routes: Routes) -> None:
        self._replicas = replicas
        self._options = options
        self.routes = routes
        self._shapes: dict[str, torch.Size] = {}
        self.last_bytes = 0
        self._warned_of: set[frozenset[str]] = set()

    def push(
        self,
        weights: _sources.Weights,
        crew: Crew,
        failures: dict[int, Exception],
        only: Sequence[Replica] | None = None,
        when_read: Callable[[], None] | None = None,
    ) -> dict[int, Exception]:
        """Push to the replicas that are not in `failures`, and return it with their errors added.

        `only` narrows them further. `when_read` is called once the source is no longer needed. An
        error of the source, of this process or of another in the crew is raised. Call this inside
        `crew.together`.
        """
        chosen = self._replicas if only is None else only
        start = time.perf_counter()
        self.last_bytes = 0
        opened: dict[Transport, Recipients] = {}
        succeeded, uploader = False, _memory.Uploader()
        try:
            pairs = _sources.pairs_of(weights, uploader)
            sizes = _sources.sizes_of(pairs)
            pairs = _sharding.agreed(pairs, self._shapes, crew)
            for name, replicas in self.routes.choose(chosen, crew, failures).items():
                transport = self.routes.transports[name]
                opened[transport] = Recipients(replicas, failures)
                transport.open(opened[transport], sizes)
            crew.meet()  # No rank starts to gather unless all will.
            tensors = _sources.readable(pairs, self._shapes, uploader)
            shapes, nbytes = self._stream(tensors, list(opened), crew)
            self.last_bytes = nbytes
            if when_read is not None:
                when_read()
            version = next_version(self._replicas)
            for transport in opened:
                transport.finish(frozenset(shapes), version)
            succeeded = not any(crew.share(bool(failures)).values())
        except Exception:
            for transport in opened:
                transport.wait()
            raise
        finally:
            uploader.close()
            self._clean_up(opened, succeeded)
        self._warn_of_unused([one for one in chosen if one.index not in failures])
        if succeeded:
            self._shapes.update(shapes)
            seconds = time.perf_counter() - start
            logger.info("pushed %d tensors, %d bytes, in %.3f s", len(shapes), nbytes, seconds)
        return failures

    def _clean_up(self, opened: Mapping[Transport, Recipients], succeeded: bool) -> None:
        try:
            # An engine that does not answer is left as it is, and the next push closes its update.
            if not succeeded:
                on_each([r for r in self._replicas if r.answers], Replica.cancel_update)
        finally:
            for transport, recipients in opened.items():
                transport.close(succeeded)
                recipients.disband()

    def _warn_of_unused(self, replicas: Sequence[Replica]) -> None:
        unused = frozenset(name for replica in replicas for name in replica.unused_names)
        if unused and unused not in self._warned_of:
            self._warned_of.add(unused)
            logger.warning("%s", _verdict.describe_unused(unused))

    def _stream(
        self,
        tensors: Iterable[tuple[str, torch.Tensor]],
        transports: Sequence[Transport],
        crew: Crew,
    ) -> tuple[dict[str, torch.Size], int]:
        # The source is read to its end even if no replica is left or a transport has failed,
        # because the trainer's other ranks wait for this one in their gathers.
        shapes, total = {}, 0
        with contextlib.ExitStack() as afterwards:
            for name, tensor in tensors:
                try:
                    for transport in transports:
                        transport.add(name, tensor)
                except Exception as error:
                    if crew.alone:
                        raise
                    crew.give_up(error)
                    afterwards.callback(_raise, error)
                    transports = []
                shapes[name] = tensor.shape
                total += tensor.numel() * self._options.dtype_for(tensor).itemsize
                del tensor  # A gathered tensor is freed before the next one is gathered.
        return shapes, total


def next_version(replicas: Sequence[Replica]) -> int:
    return 1 + max((replica.weights_version for replica in replicas), default=0)


def _raise(error: Exception) -> None:
    raise error
