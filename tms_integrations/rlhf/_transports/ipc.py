"""Sends weights by CUDA IPC, one bucket after another, through a reused GPU buffer."""

import functools
import time
from collections.abc import Callable, Sequence

import torch

from tms_integrations._engines.client.protocol import (
    PROBE,
    Bucket,
    EngineError,
    Entry,
    Handle,
    NoAnswerError,
    Traits,
)
from tms_integrations.rlhf._crew import Crew
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._replica import Recipients, Replica, on_each
from tms_integrations.rlhf._transports import buffers
from tms_integrations.rlhf._transports.buckets import NO_GPU, BucketTransport
from tms_integrations.rlhf._transports.feeders import Feeders

_PROBE_ENTRY = Entry("probe", torch.uint8, (len(PROBE),), 0)
_CLOSING_SECONDS = 2  # An engine may answer a moment before its last rank has closed a handle.
_REMEDY = (
    "Each of the engine's ranks needs a rank of the trainer on its GPU, or on one that it has peer "
    "access to. A sharded trainer's other ranks count if step() is given the module, its state "
    "dict or the trainer"
)
_NOT_RETURNED = (
    "the engine's ranks opened a trial bucket, but their closing it did not reach the trainer, so "
    "every push would leak GPU memory. The two have to share /dev/shm: for containers, --ipc=host"
)


class IpcTransport(BucketTransport):
    """One buffer serves a whole push. Another is made only while an engine still reads the first.

    Each feeder fills a buffer on its own GPU. Only handles go to the rank that drives an engine.
    """

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._own_options = options
        self._buffers: list[buffers.Buffer] = []
        self._stranded: list[buffers.Buffer] = []  # lent in a push that failed
        self._tried: set[tuple[Replica, tuple[int, ...]]] = set()  # each with its feeders

    def obstacle(self, traits: Traits) -> str | None:
        return traits.ipc_obstacle or (None if buffers.default_device() else NO_GPU)

    def prepare(self, replicas: Sequence[Replica], crew: Crew) -> dict[int, Exception]:
        if device := buffers.default_device() if replicas else buffers.device_in_use():
            self._device = device
        gpu = buffers.gpu_uuid(device) if device else None
        feeders = self._feeders = Feeders(replicas, crew, gpu, self._own_options)
        self._options = feeders.options
        errors: dict[int, Exception] = {
            one.index: EngineError(f"it runs on another host. {_REMEDY}")
            for one in replicas
            if self._own_options.transport == "auto" and not self._may_be_near(one)
        }
        new = [one for one in replicas if (one, feeders.of[one]) not in self._tried]
        # Only the plugin can read a bucket without loading it.
        errors |= self._try([one for one in new if one.traits.verifies and one.index not in errors])
        self._tried.update((one, feeders.of[one]) for one in new if one.index not in errors)
        return errors

    def _may_be_near(self, replica: Replica) -> bool:
        return replica.location.on_this_host or not self._feeders.gpus.isdisjoint(
            replica.traits.gpus
        )

    def _try(self, replicas: Sequence[Replica]) -> dict[int, Exception]:
        """Have every rank read `PROBE` from its feeder, and see that it gives the handle back."""
        lent: list[buffers.Buffer] = []

        def lend(count: int) -> list[Handle]:
            lent.append(buffers.Buffer(len(PROBE), self._device))
            lent[-1].bytes.copy_(torch.frombuffer(bytearray(PROBE), dtype=torch.uint8))
            buffers.wait_for_copies(self._device)
            return lent[-1].lend(count)

        def read(replica: Replica) -> None:
            try:
                self._read_probe(replica, self._bucket([_PROBE_ENTRY], handles[replica]))
            except NoAnswerError:
                raise
            except EngineError as error:
                raise EngineError(f"a trial bucket was not read: {error}. {_REMEDY}") from error

        def is_back(was_read: bool) -> bool:
            buffer = next(in_turn)
            buffer.recall()
            while was_read and buffer.on_loan() and time.monotonic() < deadline:
                time.sleep(0.01)
            return not buffer.on_loan()

        try:
            handles = self._feeders.ask(dict.fromkeys(replicas, 1), lend)
            errors = on_each(replicas, read)
            in_turn, deadline = iter(lent), time.monotonic() + _CLOSING_SECONDS
            back = self._feeders.ask({one: one.index not in errors for one in replicas}, is_back)
        finally:
            for buffer in lent:
                buffer.free()
            if lent:
                torch.cuda.empty_cache()
        leaks = {one.index: EngineError(_NOT_RETURNED) for one in replicas if not all(back[one])}
        return leaks | errors

    def _read_probe(self, replica: Replica, bucket: Bucket) -> None:
        replica.client.try_bucket(bucket)

    def open(self, recipients: Recipients, sizes: Sequence[int] | None) -> None:
        super().open(recipients, sizes)
        self._feeders.ask(dict.fromkeys(recipients.live, sizes), functools.partial(_same, sizes))

    def _is_needed(self) -> bool:
        return bool(self._recipients.live) or self._feeders.has_partners

    def _send(self, entries: Sequence[Entry], buffer: buffers.Buffer) -> None:
        # A handle that is never opened keeps its buffer alive, so the engines get ready first.
        self._recipients.attempt(Replica.begin_update)
        self._lend(entries, buffer, lambda one: one.traits.handle_per_tensor, Replica.load)

    def _lend(
        self,
        entries: Sequence[Entry],
        buffer: buffers.Buffer,
        handle_per_tensor: Callable[[Replica], bool],
        load: Callable[[Replica, Bucket], None],
    ) -> None:
        def lend(order: tuple[Sequence[Entry], bool]) -> list[Handle]:
            _same(entries, order[0])
            return buffer.lend(len(entries) if order[1] else 1)

        orders = {one: (entries, handle_per_tensor(one)) for one in self._recipients.live}
        handles = self._feeders.ask(orders, lend)
        self._recipients.attempt(lambda one: load(one, self._bucket(entries, handles[one])))
        self._feeders.ask({}, lambda _: None)  # The feeders wait here until the bucket is loaded.
        buffer.recall()

    def _bucket(self, entries: Sequence[Entry], handles: Sequence[Sequence[Handle]]) -> Bucket:
        return Bucket(entries, handles, buffers.gpu_uuid(self._device), buffers.host_gpu_uuids())

    def wait(self) -> None:
        pass

    def close(self, succeeded: bool) -> None:
        """Give the memory back.

        After a failure, an engine that did not answer may yet read its bucket, or may never open
        it. That buffer is freed when a later push has succeeded.
        """
        for buffer in self._buffers:
            buffer.recall()
        if not self._buffers:
            return
        if succeeded:
            while self._stranded:
                self._stranded.pop().free()
        lent = [buffer for buffer in self._buffers if buffer.on_loan()]
        self._free_idle(keep=lent)
        # After a success, torch frees what is still lent once the engine drops its view.
        self._stranded += [] if succeeded else lent
        self._buffers.clear()

    def _free_buffer(self, nbytes: int) -> buffers.Buffer:
        lent = [buffer for buffer in self._buffers if buffer.on_loan()]
        for buffer in self._buffers:
            if buffer not in lent and buffer.nbytes >= nbytes:
                return buffer
        self._free_idle(keep=lent)
        self._buffers.append(buffers.Buffer(nbytes, self._device))
        return self._buffers[-1]

    def _free_idle(self, keep: list[buffers.Buffer]) -> None:
        for buffer in self._buffers:
            if buffer not in keep:
                buffer.free()
        self._buffers = list(keep)
        torch.cuda.empty_cache()


def _same(ours: object, theirs: object) -> None:
    if ours != theirs:
        raise ValueError(
            "the ranks of a sharded trainer have to push the same tensors in the same order, "
            "because each fills the buckets for the engine's rank on its GPU"
        )
