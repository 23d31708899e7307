"""The trainer's end of vLLM's NCCL weight transfer. It needs no vLLM.

The workers read the communicator's id from a `TCPStore`, join, and add up one float. After that
they receive each tensor in a broadcast of its own.
"""

import functools
import pickle
import selectors
import socket
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch

from tms_integrations._base.nccl_thread import CLOSED, NcclThread
from tms_integrations._engines.client.protocol import EngineError, Entry, Group, NoAnswerError
from tms_integrations._torch import nccl

_ID_KEY = "broadcast_from/0/0"
_ID_MAKER = b"vllm.distributed.device_communicators.pynccl_wrapper\nncclUniqueId.from_buffer_copy\n"
_MOST_QUEUED = 32  # With a full queue, NCCL would wait inside a call, which nothing can end.


class NcclSender:
    def __init__(
        self, listener: socket.socket, group: Group, device: torch.device, timeout: float
    ) -> None:
        listener.listen()
        self._listener, self._group, self._device = listener, group, device
        # The store lasts as long as the group, because the plugin tells by it that we are gone.
        self._store: torch.distributed.Store | None = None
        self._communicator: nccl.Communicator | None = None
        self._closing = threading.Lock()
        self._thread = NcclThread(timeout, self._abort)

    def connect(self) -> None:
        self._run(self._connect, "join the NCCL group")

    def send(self, entries: Sequence[Entry], buffer: torch.Tensor) -> None:
        self._run(functools.partial(self._send, entries, buffer), "receive a bucket")

    def close(self) -> None:
        with self._closing:
            self._thread.close()
            self._store = None

    def _run(self, work: Callable[[], None], aim: str) -> None:
        failed = f"vLLM's workers did not {aim}"
        try:
            try:
                in_time = self._thread.run(work)
            except RuntimeError as error:
                hint = "" if str(error) == CLOSED else ". NCCL_DEBUG=WARN may show the cause"
                raise EngineError(f"{failed}: {error}{hint}") from None
            if not in_time:
                raise NoAnswerError(f"{failed} within the timeout of {self._thread.timeout:g} s")
        except BaseException:
            self.close()
            raise

    def _abort(self) -> None:
        self._listener.close()
        if self._communicator:
            self._communicator.abort()

    def _connect(self) -> None:
        self._meet()
        torch.cuda.set_device(self._device)
        self._stream = torch.cuda.Stream(self._device)
        torch.cuda.set_stream(self._stream)
        warm_up = torch.zeros(1, dtype=torch.float32, device=self._device)
        unique_id = nccl.new_id()
        with self._closing:
            if self._store is None:
                raise EngineError(CLOSED)
            self._store.set(_ID_KEY, _pickled(unique_id))  # type: ignore[arg-type]
        self._communicator = nccl.Communicator(unique_id, self._group.size, self._stream)
        self._communicator.add_up(warm_up)
        self._finish(self._communicator)

    def _meet(self) -> None:
        """Wait for every worker, so that NCCL is never left waiting for one that does not come."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while not selector.select(0.05):
                self._thread.require_open()
        store = torch.distributed.TCPStore(
            self._group.address,
            self._group.port,
            self._group.size,
            is_master=True,
            timeout=timedelta(seconds=self._thread.timeout),
            master_listen_fd=self._listener.detach(),
            use_libuv=False,  # as vLLM's own trainers have it
        )
        with self._closing:
            self._thread.require_open()
            self._store = store

    def _send(self, entries: Sequence[Entry], buffer: torch.Tensor) -> None:
        if self._communicator is None:
            raise EngineError("the group is not connected")
        for start in range(0, len(entries), _MOST_QUEUED):
            for entry in entries[start : start + _MOST_QUEUED]:
                self._thread.require_open()
                self._communicator.broadcast(buffer.data_ptr() + entry.offset, entry.nbytes)
            self._finish(self._communicator)

    def _finish(self, communicator: nccl.Communicator) -> None:
        event = self._stream.record_event()

        def finished() -> bool:
            if event.query():
                return True
            communicator.check()
            return False

        self._thread.wait_until(finished)


def _pickled(unique_id: bytes) -> bytes:
    """Unpickles as vLLM's own class for an id, which `pickle.dumps` would have to import."""
    argument = pickle.SHORT_BINBYTES + bytes([len(unique_id)]) + unique_id + pickle.TUPLE1
    call = pickle.GLOBAL + _ID_MAKER + argument + pickle.REDUCE
    return pickle.PROTO + bytes([4]) + call + pickle.STOP
