"""Lets `torch.multiprocessing` send tensors under tags, which CUDA IPC cannot export.

Only the storage's handle differs from torch's own. So `reduce_tensor` gives its usual tuple, which
engines and trainers take apart and hand to `rebuild_cuda_tensor`.
"""

import functools
import json
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tms_integrations._memory import checks
from tms_integrations._memory.sharing import holder, offers, owner
from tms_integrations._native import preload, registry
from tms_integrations._torch import ipc, patches

_Original = Callable[..., Any]
_PREFIX = b"tms-integrations:"
_lock = threading.RLock()


class _Handle(bytes):
    """An offer in place of a CUDA IPC handle. Unpickling one prepares the process to open it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return receive_handle, (bytes(self),)


def receive_handle(raw: bytes) -> bytes:
    """Pickles name this function, so an unpickler with a list of allowed names has to have it."""
    install()
    return _Handle(raw)


class _Sent(NamedTuple):
    """What a handle says. A holder may send on a slice of the storage that the owner offered."""

    offer: offers.StorageOffer
    start: int
    nbytes: int


def _read(handle: object) -> _Sent | None:
    if isinstance(handle, bytes) and handle.startswith(_PREFIX):
        return _Sent(*json.loads(handle.removeprefix(_PREFIX)))
    return None


def install() -> None:
    """Put the hooks in place, unless they are. Other tensors pass through them unchanged."""
    with _lock:
        _install()


@functools.cache
def _install() -> None:
    patches.around_cuda_sharing(_send, _receive, _receive_again)
    patches.after_capture_blocks(holder.let_go_of_dead)


def _send(original: _Original, storage: torch.UntypedStorage) -> Any:
    imported = holder.is_imported(storage.data_ptr())
    if not (imported or registry.owns(storage.data_ptr())):
        return original(storage)
    checks.require_no_capture("send a tensor to another process")
    torch.cuda.current_stream(storage.device).synchronize()  # so that the receiver sees its writes
    if imported:
        offer, start, ticket = holder.send_on(storage)
    else:
        offer, start = offers.make(storage, writable=True), 0
        owner.start()
        ticket = offers.keep_in_flight(storage)
    handle = _PREFIX + json.dumps(_Sent(offer, start, storage.nbytes())).encode()
    return ipc.share_result(storage, _Handle(handle), ticket)


def _receive(original: _Original, *arguments: Any) -> Any:
    handle, ticket = ipc.handle_and_ticket(arguments)
    if (sent := _read(handle)) is None:
        return original(*arguments)
    offer, start, nbytes = sent
    try:
        if offer["owner"] == offers.own_name():
            whole = offers.find(offer["number"], offer["address"], offer["nbytes"]).storage
        else:
            [whole] = holder.open_storages([offer])
    finally:
        _hand_in(offer, ticket)
    return whole if nbytes == whole.nbytes() else whole[start : start + nbytes]


def _receive_again(original: _Original, handle: object, ticket: int) -> None:
    """torch calls this in place of `_receive` if it still has the storage."""
    if (sent := _read(handle)) is None:
        original(handle, ticket)
    else:
        _hand_in(sent.offer, ticket)


def _hand_in(offer: offers.StorageOffer, ticket: int) -> None:
    if offer["owner"] == offers.own_name():
        offers.in_flight.pop(ticket, None)
    else:
        holder.hand_in(offer, ticket)


if preload.whole_process():  # tensors have a tag there before the saver's first call
    install()
