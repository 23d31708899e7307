"""`guard()` and TMS_GUARD: an operation on a paused tensor raises instead of crashing.

Two torch modes share the work. The dispatch mode sees every operator, those of a backward pass
included. The function mode sees the few Python methods that read memory without an operator.
"""

import atexit
import contextlib
import inspect
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import overrides

from tms_integrations import _memory, settings
from tms_integrations._guards.watcher import StorageWatcher
from tms_integrations._torch import modes
from tms_integrations._torch.tensors import storages_in
from tms_integrations.errors import PausedMemoryError

_READERS = {
    **{
        getattr(torch.Tensor, name): f"Tensor.{name}"
        for name in [
            "tolist",
            "numpy",
            "__array__",
            "__dlpack__",
            "__deepcopy__",
            "__reduce_ex__",
            "apply_",
            "map_",
            "map2_",
            "share_memory_",
        ]
    },
    torch.tensor: "torch.tensor",
    torch.as_tensor: "torch.as_tensor",
    torch.asarray: "torch.asarray",
}
_PRINTERS = (torch.Tensor.__repr__, torch.Tensor.__format__)
_WATCHED = frozenset([*_READERS, *_PRINTERS, torch.Tensor.untyped_storage])


def _paused_tag(storage: torch.UntypedStorage) -> str | None:
    segment = _memory.segment_at(storage.data_ptr())
    return segment.tag if segment is not None and segment.paused else None


def _refuse_if_paused(operation: str, storage: torch.UntypedStorage) -> None:
    tag = _paused_tag(storage)
    if tag is not None:
        raise PausedMemoryError(
            f"{operation} cannot use a tensor of tag {tag!r} ({storage.nbytes()} bytes at "
            f"{storage.data_ptr():#x}), which was paused at "
            f"{_memory.pause_site(tag)}. Call resume({tag!r}) first."
        )


class _OperatorGuard(StorageWatcher):
    def is_watching(self) -> bool:
        return _memory.any_paused()

    def touch(self, operation: str, storage: torch.UntypedStorage) -> None:
        _refuse_if_paused(operation, storage)


class _MethodGuard(overrides.TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and func in _WATCHED and _memory.any_paused():
            if func in _PRINTERS:
                for storage in storages_in(args[0]):
                    if (tag := _paused_tag(storage)) is not None:
                        return _describe(args[0], tag)
            elif operation := _READERS.get(func) or _serializer():
                for storage in storages_in((args, kwargs)):
                    _refuse_if_paused(operation, storage)
        return func(*args, **kwargs)


def _describe(tensor: torch.Tensor, tag: str) -> str:
    return (
        f"tensor(<paused, tag {tag!r}>, size={tuple(tensor.shape)}, dtype={tensor.dtype}, "
        f"device='{tensor.device}')"
    )


def _serializer() -> str | None:
    """Name the operation if pickle is the caller. No mode sees a plain tensor being pickled."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is torch.Tensor.__reduce_ex__.__code__:
            return "pickle or torch.save"
        frame = frame.f_back
    return None


@contextlib.contextmanager
def guard() -> Iterator[None]:
    """Guard this thread, and the backward passes that it starts, inside the block."""
    with _MethodGuard(), _OperatorGuard():
        yield


class _ThreadGuard:
    """Keeps both modes on one thread for the rest of its life."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._modes = (_MethodGuard(), _OperatorGuard())
        modes.set_lowest_modes(add=self._modes, remove=())

    def __del__(self) -> None:
        # Left in place, torch would drop the modes after the thread's Python state is gone, which
        # aborts the process if the interpreter is shutting down by then.
        if threading.get_ident() == self._thread:
            modes.set_lowest_modes(add=(), remove=self._modes)


_this_thread = threading.local()
_watching_new_threads = threading.Lock()  # taken once, never released


def _guard_this_thread() -> None:
    if not hasattr(_this_thread, "guard"):
        _this_thread.guard = _ThreadGuard()


def apply_setting() -> None:
    """If TMS_GUARD is on, guard this thread from now on, and each thread that starts later."""
    if not settings.GUARD.get():
        return
    _guard_this_thread()
    if not _watching_new_threads.acquire(blocking=False):
        return
    atexit.register(lambda: vars(_this_thread).clear())
    profiler = threading.getprofile()

    # torch's modes belong to a thread, and the profile hook is Python's one way to run code at
    # the start of every thread. It removes itself at its first call.
    def on_thread_start(frame: FrameType, event: Any, arg: object) -> None:
        sys.setprofile(profiler)
        _guard_this_thread()
        if profiler is not None:
            profiler(frame, event, arg)

    threading.setprofile(on_thread_start)
