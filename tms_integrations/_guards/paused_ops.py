"""`guard()` and TMS_GUARD: an operation on a paused tensor raises instead of crashing.

Two torch modes share the work. The dispatch mode sees every operator, those of a backward pass
included. The function mode sees the few Python methods that read memory without an operator.
"""

from __future__ import annotations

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
from torch.utils import _python_dispatch as dispatch
from torch.utils._device import DeviceContext

from tms_integrations._guards.watcher import StorageWatcher, storages_in
from tms_integrations._runtime import runtime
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
    segment = runtime.segment_at(storage.data_ptr())
    return segment.tag if segment is not None and segment.paused else None


def _refuse_if_paused(operation: str, storage: torch.UntypedStorage) -> None:
    tag = _paused_tag(storage)
    if tag is not None:
        raise PausedMemoryError(
            f"{operation} cannot use a tensor of tag {tag!r} ({storage.nbytes()} bytes at "
            f"{storage.data_ptr():#x}), which was paused at "
            f"{runtime.paused.get(tag, 'an unknown place')}. Call resume({tag!r}) first."
        )


class _OperatorGuard(StorageWatcher):
    def is_watching(self) -> bool:
        return bool(runtime.paused)

    def touch(self, operation: str, storage: torch.UntypedStorage) -> None:
        _refuse_if_paused(operation, storage)


class _MethodGuard(overrides.TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and func in _WATCHED and runtime.paused:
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
    """Name the operation if pickle wants the storage: for plain tensors it tells no mode."""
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
        self._restack(self._modes)

    def _restack(self, ours: tuple[Any, ...]) -> None:
        # A `with` block that is open now will pop the top mode when it ends, so ours go
        # underneath. Only torch's default-device mode insists on being lowest.
        functions = [overrides._pop_mode() for _ in overrides._get_current_function_mode_stack()]
        operators = [dispatch._pop_mode() for _ in dispatch._get_current_dispatch_mode_stack()]
        functions = [*ours[:1], *(mode for mode in reversed(functions) if mode not in self._modes)]
        operators = [*ours[1:], *(mode for mode in reversed(operators) if mode not in self._modes)]
        for mode in sorted(functions, key=lambda mode: not isinstance(mode, DeviceContext)):
            overrides._push_mode(mode)
        for mode in operators:
            dispatch._push_mode(mode)

    def __del__(self) -> None:
        # Left in place, torch would drop the modes after the thread has given up Python, which
        # aborts the process if the interpreter is shutting down by then.
        if threading.get_ident() == self._thread:
            self._restack(())


_this_thread = threading.local()
_watching_new_threads = threading.Lock()  # taken once, never released


def _guard_this_thread() -> None:
    if not hasattr(_this_thread, "guard"):
        _this_thread.guard = _ThreadGuard()


def guard_process() -> None:
    """Guard this thread from now on, and each thread that starts later."""
    _guard_this_thread()
    if not _watching_new_threads.acquire(blocking=False):
        return
    atexit.register(lambda: vars(_this_thread).clear())
    profiler = threading.getprofile()

    # torch's modes belong to a thread, and the profile hook is Python's one way to run code at
    # the start of every thread. It steps aside at its first call.
    def on_thread_start(frame: FrameType, event: Any, arg: object) -> None:
        sys.setprofile(profiler)
        _guard_this_thread()
        if profiler is not None:
            profiler(frame, event, arg)

    threading.setprofile(on_thread_start)
