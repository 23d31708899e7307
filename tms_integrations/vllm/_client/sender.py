"""The trainer's end of vLLM's NCCL weight transfer. It needs no vLLM.

The workers read the communicator's id from a `TCPStore`, join, and add up one float. After that
they receive each tensor in a broadcast of its own.
"""

import atexit
import functools
import pickle
import queue
import selectors
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures
from datetime import timedelta

import torch

from tms_integrations._engines.client.protocol import EngineError, Entry, Group, NoAnswerError
from tms_integrations._torch import nccl

_ID_KEY = "broadcast_from/0/0"
_ID_MAKER = b"vllm.distributed.device_communicators.pynccl_wrapper\nncclUniqueId.from_buffer_copy\n"
_MOST_QUEUED = 32  # With a full queue, NCCL would wait inside a call, which nothing can end.
_POLL_SECONDS = 0.0005
_EXIT_SECONDS = 5

_Job = tuple[Callable[[], None], "futures.Future[None]"]


class NcclSender:
    """One thread makes every NCCL call, and the callers wait for it no longer than the timeout.

    An abort during another thread's call can crash the process. So that thread also aborts the
    communicator, and is left behind if NCCL never returns to it.
    """

    def __init__(
        self, listener: socket.socket, group: Group, device: torch.device, timeout: float
    ) -> None:
        listener.listen()
        self._listener, self._group, self._device, self._timeout = listener, group, device, timeout
        # The store lasts as long as the group, because the plugin tells by it that we are gone.
        self._store: torch.distributed.Store | None = None
        self._communicator: nccl.Communicator | None = None
        self._closed: futures.Future[None] = futures.Future()
        self._closing = threading.Lock()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="tms-nccl", daemon=True)
        self._thread.start()
        _senders.add(self)

    def connect(self) -> None:
        self._run(self._connect, "join the NCCL group")

    def send(self, entries: Sequence[Entry], buffer: torch.Tensor) -> None:
        self._run(functools.partial(self._send, entries, buffer), "receive a bucket")

    def close(self) -> None:
        with self._closing:
            if not self._closed.done():
                self._closed.set_result(None)
                self._jobs.put(None)
            self._store = None

    def _run(self, work: Callable[[], None], aim: str) -> None:
        done: futures.Future[None] = futures.Future()
        self._jobs.put((work, done))
        try:
            futures.wait([done, self._closed], self._timeout, futures.FIRST_COMPLETED)
            failed = f"vLLM's workers did not {aim}"
            if not done.done() and self._closed.done():
                raise EngineError(f"{failed} before the group was closed")
            if not done.done():
                raise NoAnswerError(f"{failed} within the timeout of {self._timeout:g} s")
            if error := done.exception():
                raise EngineError(f"{failed}: {error}. NCCL_DEBUG=WARN may show the cause")
        except BaseException:
            self.close()
            raise

    def _work(self) -> None:
        try:
            while job := self._jobs.get():
                work, done = job
                try:
                    work()
                except Exception as error:
                    # Its traceback would keep the store and the buffer alive.
                    done.set_exception(RuntimeError(str(error)))
                    break
                del job, work  # The caller may free the buffer as soon as it is told.
                done.set_result(None)
        finally:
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
                raise EngineError("the group was closed")
            self._store.set(_ID_KEY, _pickled(unique_id))  # type: ignore[arg-type]
        self._communicator = nccl.Communicator(unique_id, self._group.size, self._stream)
        self._communicator.add_up(warm_up)
        self._finish(self._communicator)

    def _meet(self) -> None:
        """Wait for every worker, so that NCCL is never left waiting for one that does not come."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while not selector.select(0.05):
                self._raise_if_closed()
        store = torch.distributed.TCPStore(
            self._group.address,
            self._group.port,
            self._group.size,
            is_master=True,
            timeout=timedelta(seconds=self._timeout),
            master_listen_fd=self._listener.detach(),
            use_libuv=False,  # as vLLM's own trainers have it
        )
        with self._closing:
            self._raise_if_closed()
            self._store = store

    def _send(self, entries: Sequence[Entry], buffer: torch.Tensor) -> None:
        if self._communicator is None:
            raise EngineError("the group is not connected")
        for start in range(0, len(entries), _MOST_QUEUED):
            for entry in entries[start : start + _MOST_QUEUED]:
                self._raise_if_closed()
                self._communicator.broadcast(buffer.data_ptr() + entry.offset, entry.nbytes)
            self._finish(self._communicator)

    def _finish(self, communicator: nccl.Communicator) -> None:
        finished = self._stream.record_event()
        while not finished.query():
            communicator.check()
            self._raise_if_closed()
            time.sleep(_POLL_SECONDS)

    def _raise_if_closed(self) -> None:
        if self._closed.done():
            raise EngineError("the group was closed")


def _pickled(unique_id: bytes) -> bytes:
    """Unpickles as vLLM's own class for an id, which `pickle.dumps` would have to import."""
    argument = pickle.SHORT_BINBYTES + bytes([len(unique_id)]) + unique_id + pickle.TUPLE1
    call = pickle.GLOBAL + _ID_MAKER + argument + pickle.REDUCE
    return pickle.PROTO + bytes([4]) + call + pickle.STOP


_senders: "weakref.WeakSet[NcclSender]" = weakref.WeakSet()


@atexit.register
def _end_groups() -> None:
    """An abort has to end before CUDA shuts down."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for sender in list(_senders):
        sender.close()
        sender._thread.join(max(0, deadline - time.monotonic()))
