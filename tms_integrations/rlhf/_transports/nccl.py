"""Sends weights by each engine's own NCCL update. A bucket is filled while the last travels."""

import functools
import os
import socket
import uuid
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import torch

from tms_integrations._engines.client.protocol import (
    EngineError,
    Entry,
    Group,
    NoAnswerError,
    Sender,
    Traits,
)
from tms_integrations.rlhf._crew import Crew
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._replica import LOOPBACK, Replica, on_each, start_on_each
from tms_integrations.rlhf._threads import Jobs
from tms_integrations.rlhf._transports import buffers
from tms_integrations.rlhf._transports.buckets import NO_GPU, BucketTransport

T = TypeVar("T")

_SAME_GPU = (
    "the engine has a rank on the trainer's GPU, and NCCL refuses two ranks on one GPU: "
    "use transport='ipc', or give the engine GPUs of its own"
)


class _Link:
    """The group of the trainer and one replica. It ends at the first failure, on either side."""

    def __init__(self, replica: Replica, device: torch.device, timeout: float) -> None:
        assert replica.traits.sender is not None
        address = _address_for(replica)
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family)
        port, size = listener.getsockname()[1], 1 + replica.traits.ranks
        self.group = Group(address, port, size, f"tms-{uuid.uuid4().hex}")
        try:
            self.sender: Sender = replica.traits.sender(listener, self.group, device, timeout)
        except BaseException:
            listener.close()
            raise
        self.version = replica.weights_version
        self.close = weakref.finalize(self, self.sender.close)

    def run(self, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
        """Make the sender's call and the engine's at once. If both fail, the engine's counts."""

        def run_side(call: Callable[[], T]) -> T:
            try:
                return call()
            except BaseException:
                self.close()  # The other side would wait in vain.
                raise

        sides = {0: functools.partial(run_side, theirs), 1: functools.partial(run_side, ours)}
        failures = run_side(Jobs(sides, here=[0]).finish)
        if isinstance(failures.get(0), NoAnswerError) and 1 in failures:
            raise NoAnswerError(f"{failures[0]}; and on the trainer's side: {failures[1]}")
        if failures:
            raise failures[min(failures)]


class NcclTransport(BucketTransport):
    """Each replica has a group of its own, so that one that fails takes no other with it."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._links: dict[Replica, _Link] = {}
        self._buffers: list[buffers.Buffer] = []  # the last is the one that was handed out last
        self._travelling: Jobs | None = None

    def obstacle(self, traits: Traits) -> str | None:
        if traits.nccl_obstacle or traits.sender is None:
            return traits.nccl_obstacle or "this engine has no NCCL update"
        if (device := buffers.default_device()) is None:
            return NO_GPU
        # With a host id of its own, this process counts as another machine.
        shared = buffers.gpu_uuid(device) in traits.gpus and "NCCL_HOSTID" not in os.environ
        return _SAME_GPU if shared else None

    def prepare(self, replicas: Sequence[Replica], crew: Crew) -> dict[int, Exception]:
        if replicas and (device := buffers.default_device()):
            if device != getattr(self, "_device", device):
                self._end_groups(list(self._links))
            self._device = device
        return on_each(replicas, self._ensure_group)

    def _ensure_group(self, replica: Replica) -> None:
        replica.refresh()
        link = self._links.get(replica)
        # Another version means that the engine was restarted, or has been in another's group.
        if link and link.close.alive and link.version == replica.weights_version:
            return
        self._end_groups([replica])
        with replica.ready_to_join():
            self._form_group(replica)

    def _form_group(self, replica: Replica) -> None:
        link = self._links[replica] = _Link(replica, self._device, self._options.timeout)
        try:
            link.run(link.sender.connect, lambda: replica.client.join(link.group))
        except EngineError as error:
            raise type(error)(
                f"it did not join the NCCL group at {link.group.address} port {link.group.port}: "
                f"{error}. Each of its ranks has to reach that address, and NCCL_SOCKET_IFNAME has "
                "to name a network that both sides share"
            ) from error

    def _end_groups(self, replicas: Collection[Replica]) -> None:
        for replica in replicas:
            if link := self._links.pop(replica, None):
                link.close()

    def _is_needed(self) -> bool:
        return bool(self._recipients.live)

    def _free_buffer(self, nbytes: int) -> buffers.Buffer:
        buffer = self._buffers.pop(0) if len(self._buffers) == 2 else None
        if buffer is not None and buffer.nbytes < nbytes:
            buffer.free()
            buffer = None
        self._buffers.append(buffer or buffers.Buffer(nbytes, self._device))
        return self._buffers[-1]

    def _send(self, entries: Sequence[Entry], buffer: buffers.Buffer) -> None:
        def deliver(replica: Replica) -> None:
            link = self._links[replica]
            link.run(
                lambda: link.sender.send(entries, buffer.bytes),
                lambda: replica.receive(link.group, entries),
            )

        self.wait()
        self._recipients.attempt(Replica.begin_update)
        self._travelling = start_on_each(self._recipients.live, deliver, background=True)

    def wait(self) -> None:
        if self._travelling:
            self._recipients.finish(self._travelling)
            self._travelling = None

    def finish(self, names: Collection[str], version: int) -> None:
        super().finish(names, version)
        for replica in self._recipients.live:
            self._links[replica].version = version

    def close(self, succeeded: bool) -> None:
        if self._travelling:  # after Ctrl-C
            self._travelling.cancel()
            self._travelling = None
            self._end_groups(self._recipients.live)
        if self._buffers:
            while self._buffers:
                self._buffers.pop().free()
            torch.cuda.empty_cache()


def _address_for(replica: Replica) -> str:
    """Only this address is listened on."""
    all_here = set(replica.traits.gpus) <= set(buffers.host_gpu_uuids())
    return (
        LOOPBACK if replica.location.on_this_host and all_here else replica.location.own_address()
    )
