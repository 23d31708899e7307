"""One of a trainer's two tags: the model's, or that of the optimizer's state."""

import functools
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError, Future

import torch

from tms_integrations import _memory
from tms_integrations._offload import adoption
from tms_integrations._offload.guard import Guard
from tms_integrations._torch import holders
from tms_integrations.errors import MemorySaverError, OutOfMemoryError, PausedMemoryError


def _failed(future: "Future[None]") -> bool:
    """Waits for it."""
    try:
        return future.exception() is not None
    except CancelledError:
        return True


class Part:
    def __init__(self, tag: str) -> None:
        self.tag = tag
        self.guard = Guard(tag, self.is_away, self.require)
        self.leaving = False  # the transfer in the background is a pause
        self._future: Future[None] | None = None
        self._redo: Callable[[], None] | None = None
        self._detour: holders.Detour | None = None
        self._lock = threading.RLock()  # the transfer's thread ends the detour too
        # Storages that did not fit into the tag on a full GPU. They spend this pause as plain
        # copies in host memory, and the resume allocates them in the tag.
        self.parked: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def start(
        self, background: Callable[[], "Future[None]"], redo: Callable[[], None], *, leaving: bool
    ) -> None:
        """Start a transfer that goes on while the user's code runs.

        If it fails, `finish` calls `redo` to do it in the foreground.
        """
        self._future, self._redo, self.leaving = None, redo, leaving
        message = f"the tag {self.tag!r} is being copied. Use tensor.detach(), which waits for that"
        detour = self._detour = holders.Detour(self.guard.tensors(), message)
        detour.begin()

        def end_detour(future: "Future[None]") -> None:
            with self._lock:
                if self._detour is detour and not _failed(future):
                    detour.end()

        future = self._future = background()
        future.add_done_callback(end_detour)
        if self._redo is None:  # A signal handler has called `finish`, and taken the guard down.
            self._redo = redo
            self.finish(retry=False)

    def start_resume(self) -> None:
        """Start a resume that the caller finishes before it returns to the user's code."""
        self._future, self._redo = None, functools.partial(_memory.resume, [self.tag])
        self._future = _memory.resume_async([self.tag])

    def finish(self, *, retry: bool = True) -> None:
        """Wait for the transfer in the background, if there is one."""
        future, redo = self._future, self._redo
        if redo is None:
            return
        try:
            # Without a future, Ctrl-C came as the transfer started, and `redo` waits for it.
            if future is None or (_failed(future) and retry):
                redo()
        except MemorySaverError:
            self._forget_transfer()
            raise
        self._forget_transfer()

    def _forget_transfer(self) -> None:
        with self._lock:
            if self._detour:
                self._detour.end()
            self._future, self._redo, self._detour, self.leaving = None, None, None, False

    @property
    def paused(self) -> bool:
        return bool(self.parked) or _memory.is_paused(self.tag)

    def is_away(self) -> bool:
        """`paused`, once any transfer has ended. After a failed pause the part can be used."""
        self.finish(retry=not self.leaving)
        return self.paused

    def require(self, action: str) -> None:
        if self.is_away():
            raise PausedMemoryError(
                f"cannot {action}: tag {self.tag!r} was paused at {_memory.pause_site(self.tag)}. "
                "Call resume() on what offload() returned"
            )
        self.guard.take_down()

    def park(self, copies: dict[torch.UntypedStorage, torch.UntypedStorage]) -> None:
        self.parked.update(copies)
        for storage in copies:
            storage.resize_(0)

    def unpark(self) -> None:
        while self.parked:
            storage, copy = next(iter(self.parked.items()))
            try:
                if not storage.nbytes():
                    adoption.resize_into(self.tag, storage, copy.nbytes())
            except torch.OutOfMemoryError as error:
                raise OutOfMemoryError(f"cannot resume {self.tag!r}: {error}") from None
            storage.copy_(copy)
            del self.parked[storage]

    def is_fully_guarded(self) -> bool:
        """Whether nothing can read this part without asking, which a background transfer needs."""
        return not self.parked and self.guard.covers(adoption.adopted_by(self.tag))

    def fits(self) -> bool:
        """Whether a resume is sure to find room, allowing for the gaps between tensors."""
        needed: Counter[torch.device] = Counter()
        for storage in adoption.adopted_by(self.tag):
            needed[storage.device] += storage.nbytes()
        return bool(needed) and all(
            device.type == "cpu" or torch.cuda.mem_get_info(device)[0] >= nbytes * 1.1 + 2**26
            for device, nbytes in needed.items()
        )
