"""A holder's side: storages that lie in another process's memory."""

import contextlib
import dataclasses
import itertools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tms_integrations._base.log import logger
from tms_integrations._memory import checks, interrupts, routes
from tms_integrations._memory.sharing import channel, owner
from tms_integrations._memory.sharing.channel import Channel
from tms_integrations._memory.sharing.offers import StorageOffer
from tms_integrations._native import sharing as native
from tms_integrations._neighbours import this_process
from tms_integrations._torch.gpus import gpu_uuid
from tms_integrations._torch.tensors import storage_at
from tms_integrations.errors import MemorySaverError, PausedMemoryError

_counter = itertools.count()
_lock = threading.RLock()  # guards all below. A fork waits for it, as for the owner's


class _Window(NamedTuple):
    """Which of an owner's slabs are mapped, and how. Storages on the same slabs share one."""

    address: int  # in the owner
    size: int
    writable: bool


@dataclasses.dataclass(eq=False)
class _Hold:
    offer: StorageOffer
    device: int
    number: int = dataclasses.field(default_factory=_counter.__next__)
    window: _Window | None = None
    address: int = 0  # in this process, once it is mapped


class _Connection:
    """All that this process holds of one owner."""

    def __init__(self, offer: StorageOffer) -> None:
        self._channel = Channel.connect(offer["owner"])
        self._pid = offer["pid"]
        self.holds: set[_Hold] = set()
        self._addresses: dict[_Window, int] = {}  # in this process
        self._users: defaultdict[_Window, set[_Hold]] = defaultdict(set)
        far_end, self._lifeline = os.pipe()  # forked children keep it, as they keep the memory
        self.tell("hello", this_process().notice.name, descriptors=[far_end])
        os.close(far_end)

    def tell(self, verb: str, *arguments: Any, descriptors: Sequence[int] = ()) -> None:
        """An owner that has ended needs no telling."""
        with contextlib.suppress(OSError):
            self._channel.send({"verb": verb, "arguments": arguments}, descriptors)

    @contextlib.contextmanager
    def ask(self, verb: str, *arguments: Any) -> Iterator[tuple[Any, list[int]]]:
        """Yields the result, and the descriptors that came with it."""
        serial = next(_counter)
        self._channel.send({"verb": verb, "arguments": arguments, "serial": serial})
        while True:  # an interrupted call may have left its reply unread
            reply, descriptors = self._channel.receive()
            try:
                if reply["serial"] != serial:
                    continue
                if "error" in reply:
                    kind = PausedMemoryError if reply["paused"] else MemorySaverError
                    raise kind(f"process {self._pid} answered: {reply['error']}")
                yield reply["result"], descriptors
                return
            finally:
                channel.close_all(descriptors)

    def take(self, holds: list[_Hold]) -> None:
        """Have the owner hold the storages, and map the windows that are not mapped yet."""
        self.holds.update(holds)
        storages = [
            [h.number, h.offer["number"], h.offer["address"], h.offer["nbytes"]] for h in holds
        ]
        with self.ask("hold", storages) as (windows, _):
            missing = {}
            for hold, (address, size) in zip(holds, windows, strict=True):
                hold.window = window = _Window(address, size, hold.offer["writable"])
                self._users[window].add(hold)
                if window not in self._addresses:
                    missing[window] = hold
        while missing:
            self._map_some(missing)
        for hold in holds:
            assert hold.window is not None
            hold.address = (
                self._addresses[hold.window] + hold.offer["address"] - hold.window.address
            )

    def _map_some(self, missing: dict[_Window, _Hold]) -> None:
        """The owner sends few descriptors at a time, so that neither side runs out of them."""
        with self.ask("export", [hold.number for hold in missing.values()]) as (sizes, descriptors):
            if len(descriptors) < len(sizes):
                raise MemorySaverError("this process has too many open files. Raise `ulimit -n`")
            while sizes:
                window = next(iter(missing))
                count = [*itertools.accumulate(sizes)].index(window.size) + 1
                self._addresses[window] = native.import_window(
                    missing.pop(window).device, descriptors[:count], sizes[:count], window.writable
                )
                sizes, descriptors = sizes[count:], descriptors[count:]

    def let_go(self, hold: _Hold) -> None:
        """The owner hears of it last, when the memory is unmapped. It can be called again."""
        if (window := hold.window) is not None:
            self._users[window].discard(hold)
            if not self._users[window]:
                if window in self._addresses:
                    native.unimport(self._addresses[window])
                    del self._addresses[window]
                del self._users[window]
        self.tell("let_go", [hold.number])
        self.holds.discard(hold)

    def hang_up(self) -> None:
        self._channel.socket.close()

    def close(self) -> None:
        self.hang_up()
        os.close(self._lifeline)


_connections: dict[str, _Connection] = {}  # by owner
_storages: weakref.WeakValueDictionary[str, torch.UntypedStorage] = weakref.WeakValueDictionary()
_ended: list[_Hold] = []  # their storages are dead, and the owners have not been told


@contextlib.contextmanager
def _talking_to(offer: StorageOffer) -> Iterator[_Connection]:
    try:
        with _lock:
            if offer["owner"] not in _connections:
                _connections[offer["owner"]] = _Connection(offer)
            yield _connections[offer["owner"]]
    except OSError as error:
        cause = str(error)
        if isinstance(error, ConnectionError):
            cause = "it has ended, or it has another user, host or network namespace than this one"
        raise MemorySaverError(
            f"cannot reach process {offer['pid']}, which owns the shared tensor: {cause}"
        ) from None
    finally:
        let_go_of_dead()


def _device_of(offer: StorageOffer) -> int:
    visible = [gpu_uuid(device) for device in range(torch.cuda.device_count())]
    if offer["gpu"] not in visible:
        raise MemorySaverError(
            f"a tensor of process {offer['pid']} is on GPU {offer['gpu']}, which this process does "
            "not see. Run both on one host, and add that GPU to CUDA_VISIBLE_DEVICES"
        )
    return visible.index(offer["gpu"])


def _key(offer: StorageOffer) -> str:
    return str(sorted(offer.items()))


def open_storages(wanted: Sequence[StorageOffer]) -> list[torch.UntypedStorage]:
    """Map all of the storages or none. One that is open already is not mapped again."""
    checks.require_no_capture("open a shared tensor")
    found = {key: _storages.get(key) for key in map(_key, wanted)}
    by_owner = defaultdict(list)
    for key, offer in {_key(offer): offer for offer in wanted}.items():
        if found[key] is None:
            by_owner[offer["owner"]].append(_Hold(offer, _device_of(offer)))
    try:
        for holds in by_owner.values():
            for start in range(0, len(holds), channel.ITEMS_PER_MESSAGE):
                found |= _open(holds[start : start + channel.ITEMS_PER_MESSAGE])
    except BaseException:
        found.clear()  # or the traceback would keep the holds
        raise
    return [storage for offer in wanted if (storage := found[_key(offer)]) is not None]


def _open(holds: list[_Hold]) -> dict[str, torch.UntypedStorage]:
    with _talking_to(holds[0].offer) as connection:
        try:
            connection.take(holds)
            return {_key(hold.offer): _storage_on(hold) for hold in holds}
        except BaseException:
            _ended.extend(holds)
            raise


def _storage_on(hold: _Hold) -> torch.UntypedStorage:
    storage = storage_at(hold.address, hold.offer["nbytes"], torch.device("cuda", hold.device))
    weakref.finalize(storage, _storage_died, hold, os.getpid()).atexit = False
    _storages[_key(hold.offer)] = storage
    return storage


def _storage_died(hold: _Hold, pid: int) -> None:
    if pid == os.getpid():
        _ended.append(hold)
        let_go_of_dead()


def let_go_of_dead() -> None:
    """Unmap what no storage uses, and tell the owners.

    A storage can die at any moment. If the lock is taken, whoever has it does this afterwards.
    During a capture, which a wait for the device would invalidate, it is left until the end.
    """
    while not interrupts.holds(_lock):
        try:
            if not _lock.acquire(blocking=False):
                return
            if _ended and (checks.capturing() or routes.captures):
                return
            _let_go(_ended[:])
        except RuntimeError as error:
            logger.warning("could not let go of another process's memory: %s", str(error))
            return
        finally:
            if interrupts.holds(_lock):
                _lock.release()
        if not _ended:
            return


def _let_go(holds: list[_Hold]) -> None:
    for device in {hold.device for hold in holds}:
        torch.cuda.synchronize(device)  # queued work may still use the memory
    for hold in holds:
        if connection := _connections.get(hold.offer["owner"]):
            connection.let_go(hold)
        _ended.remove(hold)
    for name in [name for name, connection in _connections.items() if not connection.holds]:
        _connections.pop(name).close()


def _all_holds() -> list[_Hold]:
    return [hold for connection in _connections.copy().values() for hold in connection.holds.copy()]


def send_on(storage: torch.UntypedStorage) -> tuple[StorageOffer, int, int]:
    """For an imported storage or a slice of one: the offer, the slice's start, and a ticket.

    The owner keeps its storage alive until the receiver hands in the ticket.
    """
    start, nbytes = storage.data_ptr(), storage.nbytes()
    hold = next(
        hold for hold in _all_holds() if 0 <= start - hold.address <= hold.offer["nbytes"] - nbytes
    )
    with _talking_to(hold.offer) as connection, connection.ask("send_on", hold.number) as answer:
        return hold.offer, start - hold.address, answer[0]


def hand_in(offer: StorageOffer, ticket: int) -> None:
    """Tell the owner, if it is still there, that a storage that was sent has arrived."""
    with contextlib.suppress(MemorySaverError), _talking_to(offer) as connection:
        connection.tell("arrived", ticket)


def is_imported(address: int) -> bool:
    """Whether an address lies in memory that this process has mapped from another."""
    return bool(_connections) and native.is_imported(address)


def imported_bytes() -> dict[int, int]:
    """The size of the storages that this process holds, by their owner's pid."""
    let_go_of_dead()
    sizes: defaultdict[int, int] = defaultdict(int)
    for hold in _all_holds():
        sizes[hold.offer["pid"]] += hold.offer["nbytes"]
    return sizes


def shares_anything() -> bool:
    """Whether another process holds memory of this one, or this one holds another's."""
    return bool(imported_bytes() or owner.holders())


def _forget_in_child() -> None:
    """A child that kept the connections open would keep the holds after its parent has died."""
    for connection in _connections.values():
        connection.hang_up()
    for record in _connections, _storages, _ended:
        record.clear()
    _lock.release()


# Registered after the owner's, so that a fork takes this lock first. An import from this very
# process takes the two in that order too.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_forget_in_child
)
