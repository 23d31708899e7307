"""Broadcasts that end within a time limit, and whose failure never ends the process."""

import atexit
import contextlib
import datetime
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
_POLL_SECONDS = 0.0005
_ABORT_SECONDS = 5.0
_environment = threading.Lock()


@contextlib.contextmanager
def without_watchdog() -> Iterator[None]:
    """An NCCL group that is made inside has no watchdog, which would end the process on an error.

    torch reads the variable when it makes the group. Checked on torch 2.11 and 2.14.
    """
    with _environment:
        before = os.environ.get(_BLOCKING_WAIT)
        os.environ[_BLOCKING_WAIT] = "1"
        try:
            yield
        finally:
            if before is None:
                del os.environ[_BLOCKING_WAIT]
            else:
                os.environ[_BLOCKING_WAIT] = before


def first_rank_of(
    store: dist.Store, name: str, size: int, backend: str, timeout: datetime.timedelta
) -> Any:
    """Rank 0 of a group whose other ranks give `store` and `name` to `_new_process_group_helper`.

    It is unknown to this process's own groups. Checked on torch 2.11 and 2.14.
    """
    store = dist.PrefixStore(f"{name}/", store)
    if backend == "gloo":
        return dist.ProcessGroupGloo(dist.PrefixStore("cpu/", store), 0, size, timeout)
    with without_watchdog():
        options = dist.ProcessGroupNCCL.Options()
        return dist.ProcessGroupNCCL(dist.PrefixStore("cuda/", store), 0, size, options)


def group_named(name: str) -> Any:
    """Checked on torch 2.11 and 2.14."""
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def new_stream(device: torch.device) -> torch.cuda.Stream | None:
    """torch hands out 32 streams of each priority in turn, and NCCL may be stuck on a low one."""
    return torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Unlike `torch.cuda.stream`, this never turns a new thread back to GPU 0."""
    if stream is None:
        yield
    else:
        torch.cuda.set_device(stream.device)
        with torch.cuda.stream(stream):
            yield


class Channel:
    """Broadcasts from rank 0 of a group that has no watchdog.

    NCCL blocks without limit while it connects, and is not safe to abort meanwhile. So one thread
    of the channel's own makes every call, the abort too, and callers only wait for that thread.
    """

    def __init__(self, make_group: Callable[[], Any], device: torch.device, timeout: float) -> None:
        self._timeout = timeout
        self._why_closed: str | None = None
        self._jobs: queue.SimpleQueue[tuple[torch.Tensor, threading.Event] | None]
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, args=(make_group, device), daemon=True)
        # A thread that comes back from torch while Python shuts down would abort the process.
        atexit.register(self.close_and_wait)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._why_closed is not None

    def require_open(self) -> None:
        if self.closed:
            raise RuntimeError(self._why_closed)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """No stream may still be using `tensor`. A failure closes the channel."""
        self.require_open()
        done, deadline = threading.Event(), time.monotonic() + self._timeout
        self._jobs.put((tensor, done))
        while not done.wait(0.02):
            if time.monotonic() > deadline:
                self.time_out()
            if self.closed:
                self.close_and_wait()
                self.require_open()

    def time_out(self) -> None:
        self.close(f"the group's members did not all take part within {self._timeout:g} s")

    def close(self, why: str = "the group was closed") -> None:
        """Have the group aborted. Any thread may call this, and it does not wait."""
        self._why_closed = self._why_closed or why
        self._jobs.put(None)

    def close_and_wait(self) -> bool:
        """Returns False if the thread is still stuck in NCCL."""
        self.close()
        self._thread.join(min(self._timeout, _ABORT_SECONDS))
        return not self._thread.is_alive()

    def _work(self, make_group: Callable[[], Any], device: torch.device) -> None:
        try:
            with on_stream(new_stream(device)):
                self._serve(make_group())
        except Exception as error:
            self.close(str(error))
        atexit.unregister(self.close_and_wait)

    def _serve(self, group: Any) -> None:
        try:
            while self._run_next(group):
                pass
        except Exception as error:
            self.close(str(error))
        group.abort()

    def _run_next(self, group: Any) -> bool:
        job = self._jobs.get()
        if job is None:
            return False
        done, work = job[1], group.broadcast([job[0]], dist.BroadcastOptions())
        while not work.is_completed():
            self.require_open()
            time.sleep(_POLL_SECONDS)
        work.wait()  # This raises if it completed with an error.
        del job, work  # The caller may free the tensor next.
        done.set()
        return True
