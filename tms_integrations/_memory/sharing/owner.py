"""The owner's side: a thread that hands out descriptors, and knows who holds what.

Only that thread changes the record of holds, so no interrupt can leave it half changed.
"""

import _thread
import collections
import dataclasses
import os
import select
import socket
import threading
import time
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from tms_integrations._base.units import format_bytes
from tms_integrations._memory.sharing import channel, offers
from tms_integrations._memory.sharing.channel import Channel, Message
from tms_integrations._native import checkpoint
from tms_integrations._native import sharing as native
from tms_integrations.errors import MemorySaverError, PausedMemoryError

_CATCH_UP_SECONDS = 30
_RETRY_SECONDS = 0.05

# Held while descriptors are open or are being made. A fork waits for it, because a child that
# inherited a descriptor would keep its memory on the GPU.
_lock = threading.RLock()


class Holder(NamedTuple):
    """A process that holds tensors of one tag. `nbytes` counts their whole storages."""

    pid: int
    name: str
    tag: str
    nbytes: int

    def __str__(self) -> str:
        size = format_bytes(self.nbytes)
        return f"process {self.pid} ({self.name}) holds {size} of tag {self.tag!r}"


class _Hold(NamedTuple):
    offered: offers.Offered
    nbytes: int  # the owner may resize the storage
    window: native.Range


@dataclasses.dataclass
class _Client:
    """One holder's connection. The methods in `_VERBS` are its requests."""

    channel: Channel
    name: str = ""
    # A pipe that stays open until the holder and the children that it forks have all ended.
    lifeline: list[int] = dataclasses.field(default_factory=list)
    holds: dict[int, _Hold] = dataclasses.field(default_factory=dict)  # by the holder's number

    def hello(self, name: str) -> None:
        self.name = name

    def hold(self, storages: list[list[int]]) -> list[native.Range]:
        if checkpoint.is_released():
            raise PausedMemoryError("it has released its CUDA context")
        found = [offers.find(*storage[1:]) for storage in storages]
        windows = native.hold([(address, nbytes) for *_, address, nbytes in storages])
        for (number, *_, nbytes), offered, window in zip(storages, found, windows, strict=True):
            self.holds[number] = _Hold(offered, nbytes, window)
        return windows

    def let_go(self, numbers: list[int]) -> None:
        held = [number for number in numbers if number in self.holds]
        native.let_go([self.holds[number].window for number in held])
        for number in held:
            del self.holds[number]

    def send_on(self, number: int) -> int:
        return offers.keep_in_flight(self.holds[number].offered.storage)

    def arrived(self, ticket: int) -> None:
        offers.in_flight.pop(ticket, None)

    def summary(self) -> list[Holder]:
        sizes: collections.Counter[str] = collections.Counter()
        for hold in self.holds.copy().values():
            sizes[hold.offered.tag] += hold.nbytes
        return [Holder(self.channel.pid, self.name, *pair) for pair in sizes.items()]

    def answer(self, request: Message) -> None:
        """A request that has no serial number gets no answer."""
        verb, arguments = request["verb"], request["arguments"]
        descriptors: list[int] = []
        reply: Message
        try:
            if verb == "export":
                descriptors, sizes = native.export([self.holds[n].window for n in arguments[0]])
                reply = {"result": sizes}
            else:
                reply = {"result": _VERBS[verb](self, *arguments)}
        except (MemorySaverError, ValueError) as error:
            reply = {"error": str(error), "paused": isinstance(error, PausedMemoryError)}
        try:
            if "serial" in request:
                self.channel.send(reply | {"serial": request["serial"]}, descriptors)
        finally:
            channel.close_all(descriptors)


_VERBS: dict[str, Any] = {
    method.__name__: method
    for method in (_Client.hello, _Client.hold, _Client.let_go, _Client.send_on, _Client.arrived)
}


class _Server:
    def __init__(self) -> None:
        self.clients: dict[int, _Client] = {}  # by descriptor
        self.ended: dict[int, list[Holder]] = {}  # what dead holders held, by open lifeline
        self._listener = channel.listen(offers.own_name())
        self._bell, self._bell_pull = socket.socketpair()
        self._waiting: collections.deque[_thread.LockType] = collections.deque()
        self._poll = select.poll()
        for one in self._listener, self._bell:
            self._poll.register(one, select.POLLIN)

    def run(self) -> None:
        while True:
            if self._bell.fileno() in dict(self._poll.poll()):
                self._bell.recv(4096)
            waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
            while self._serve_ready():
                pass
            for one in waiting:
                one.release()

    def _serve_ready(self) -> bool:
        ready = [descriptor for descriptor, _ in self._poll.poll(0)]
        for descriptor in ready:
            if descriptor == self._listener.fileno():
                self._accept()
            elif descriptor in self.clients:
                self._serve(descriptor)
            elif descriptor in self.ended:
                del self.ended[descriptor]
                self._poll.unregister(descriptor)
                os.close(descriptor)
        return any(one not in (self._listener.fileno(), self._bell.fileno()) for one in ready)

    def _accept(self) -> None:
        try:
            with _lock:
                client = _Client(Channel(self._listener.accept()[0]))
                self.clients[client.channel.socket.fileno()] = client
            self._poll.register(client.channel.socket, select.POLLIN)
        except OSError:  # another user's process, or this one has too many open files
            time.sleep(_RETRY_SECONDS)

    def _serve(self, descriptor: int) -> None:
        client = self.clients[descriptor]
        try:
            request, descriptors = client.channel.receive()
            client.lifeline += descriptors
            with _lock:
                client.answer(request)
        except Exception:  # the holder has ended, or is no holder
            self._drop(client)

    def _drop(self, client: _Client) -> None:
        if client.holds and client.lifeline:
            self.ended[lifeline := client.lifeline.pop()] = client.summary()
            self._poll.register(lifeline, select.POLLIN)
        channel.close_all(client.lifeline)
        client.let_go([*client.holds])
        self._poll.unregister(client.channel.socket)
        del self.clients[client.channel.socket.fileno()]
        client.channel.socket.close()

    def catch_up(self) -> None:
        """Return once all that the holders have said so far has been acted on."""
        done = threading.Lock()
        done.acquire()
        self._waiting.append(done)
        self._bell_pull.send(b"\0")
        done.acquire(timeout=_CATCH_UP_SECONDS)

    def close_inherited(self) -> None:
        connections = (client.channel.socket for client in self.clients.values())
        for one in self._listener, self._bell, self._bell_pull, *connections:
            one.close()


_servers: list[_Server] = []  # none until the first offer, and then one


def start() -> None:
    """Answer holders from now on."""
    with _lock:
        if not _servers:
            _servers.append(_Server())
            # Unknown to `threading`, because compaction needs to be the only thread that may
            # launch work, and this one launches none.
            _thread.start_new_thread(_servers[0].run, ())


def _server_in_use() -> _Server | None:
    """The server, once it has caught up, unless no holder is known to it."""
    if not _servers or not (_servers[0].clients or _servers[0].ended):
        return None
    _servers[0].catch_up()
    return _servers[0]


def _clients() -> list[_Client]:
    return [*server.clients.copy().values()] if (server := _server_in_use()) else []


def holders(tags: Collection[str] | None = None) -> list[Holder]:
    """Who holds tensors of these tags, or of any. One that has let go or died is never listed."""
    found = (holder for client in _clients() for holder in client.summary())
    return [holder for holder in found if tags is None or holder.tag in tags]


def is_shared(storage: torch.UntypedStorage) -> bool:
    """Whether another process holds this storage, or is yet to receive it."""
    if not offers.was_offered(storage):
        return False
    held = [hold.offered.storage for one in _clients() for hold in one.holds.copy().values()]
    return storage in [*held, *offers.in_flight.copy().values()]


def kept_by_orphans(tags: Collection[str] | None = None) -> list[str]:
    """Describes the memory of these tags, or of any, that dead holders' forked children keep.

    A child inherits its parent's files of the driver, which frees nothing until they are closed.
    """
    server = _server_in_use()
    return [
        f"process {one.pid} ({one.name}) has ended, but the driver cannot free the "
        f"{format_bytes(one.nbytes)} that it held of tag {one.tag!r} until the processes that it "
        "forked have ended too"
        for held in (server.ended.copy().values() if server else [])
        for one in held
        if tags is None or one.tag in tags
    ]


def require_unheld(tags: Collection[str]) -> None:
    """Raise if a pause of these tags could not free them, because a process holds some of them."""
    if found := holders(tags):
        raise MemorySaverError(
            f"{', and '.join(map(str, found))}. Delete the shared tensors there, or end the process"
        )


def _forget_in_child() -> None:
    if _servers:
        _servers.pop().close_inherited()
    _lock.release()


os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_forget_in_child
)
