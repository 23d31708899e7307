"""Broadcasts that end within a time limit, and whose failure never ends the process."""

import contextlib
import datetime
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from tms_integrations._base.nccl_thread import NcclThread

_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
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


class Channel(NcclThread):
    """Broadcasts from rank 0 of a group that has no watchdog."""

    def __init__(self, make_group: Callable[[], Any], device: torch.device, timeout: float) -> None:
        self._group: Any = None
        super().__init__(timeout, self._abort)
        self.begin(functools.partial(self._connect, make_group, device))

    def broadcast(self, tensor: torch.Tensor) -> None:
        """No stream may still be using `tensor`. A failure closes the channel."""
        self.require_open()
        with contextlib.suppress(RuntimeError):
            if self.run(functools.partial(self._broadcast, tensor)):
                return
            self.time_out()
        self.close_and_wait()
        self.require_open()

    def time_out(self) -> None:
        self.close(f"the group's members did not all take part within {self.timeout:g} s")

    def _connect(self, make_group: Callable[[], Any], device: torch.device) -> None:
        if (stream := new_stream(device)) is not None:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        self._group = make_group()

    def _broadcast(self, tensor: torch.Tensor) -> None:
        work = self._group.broadcast([tensor], dist.BroadcastOptions())
        self.wait_until(work.is_completed)
        work.wait()  # This raises if it completed with an error.

    def _abort(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.abort()
