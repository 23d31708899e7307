"""What is in force inside `with deferred():`."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tms_integrations._deferred.emulation import resolve_device
from tms_integrations._deferred.places import Group, Place, places
from tms_integrations._deferred.tensors import call
from tms_integrations._torch import allocator
from tms_integrations.errors import MemorySaverError

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
_LOADER_PRIORITY = 19  # just before torch's own loader for CUDA


def cuda_started() -> bool:
    return torch.cuda.is_initialized() or allocator.forked_after_cuda_started()


class _Active(threading.local):
    mode: DeferringMode | None = None  # of this thread's last block


_active = _Active()


@functools.cache
def _register_loader() -> None:
    """torch.load puts storages on a GPU without any call that a mode sees, and would start CUDA."""

    def load(storage: Any, location: str) -> torch.UntypedStorage | None:
        mode = _active.mode
        if mode is None or not mode.deferring or not location.startswith("cuda"):
            return None  # torch asks the next loader
        own: torch.UntypedStorage = storage if storage.resizable() else storage.clone()  # mmap
        places[own] = Place(mode.group, resolve_device(location))
        return own

    torch.serialization.register_package(_LOADER_PRIORITY, lambda storage: None, load)


class DeferringMode(TorchFunctionMode):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group
        self._settings = contextlib.ExitStack()
        self.deferring = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not self.deferring:
            return func(*args, **kwargs or {})
        return call(self.group, func, args, kwargs or {})

    def start(self) -> None:
        if _active.mode is not None and _active.mode.deferring:
            raise MemorySaverError("deferred() blocks cannot be nested: end the outer one first")
        self.deferring = True
        _register_loader()
        _active.mode = self
        # By default torch.cuda.is_available() starts the driver, and a forked child
        # cannot use a driver that its parent has started.
        if _ASK_NVML not in os.environ:
            os.environ[_ASK_NVML] = "1"
            self._settings.callback(os.environ.pop, _ASK_NVML, None)
        # Recurrent layers hand their weights to cuDNN as soon as these report a CUDA device.
        self._settings.callback(
            setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled
        )
        torch.backends.cudnn.enabled = False
        self._clean_at_start = not cuda_started()

    def stop(self) -> None:
        """Let calls through from now on, even if the `with` block goes on."""
        self.deferring = False
        self._settings.close()

    def warn_if_cuda_started(self) -> None:
        if self.deferring and self._clean_at_start and cuda_started():
            warnings.warn(
                "CUDA was started inside deferred(), by a torch.cuda call, pinned memory or "
                "another thread. Forked workers will not be able to use the GPU.",
                RuntimeWarning,
                stacklevel=4,
            )
