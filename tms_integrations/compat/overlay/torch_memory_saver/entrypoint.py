"""Upstream's ``TorchMemorySaver``: its signatures and defaults, over ours."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from tms_integrations import settings
from tms_integrations._base import arguments
from tms_integrations._native import preload
from tms_integrations.compat import _backends, _transfers

from .binary_wrapper import BinaryWrapper

if TYPE_CHECKING:
    import torch

    from tms_integrations.saver import TorchMemorySaver as Saver

_HOOK_MODES = ("preload", "torch")


def watch_torch_early() -> None:
    """In whole-process mode, keep torch's own state out of the tag from now on."""
    if "torch" in sys.modules and preload.whole_process():
        from tms_integrations import _memory

        _memory.watch_whole_process()


class _TorchMemorySaverImpl:
    """Exists once the saver has been used. Frameworks reach through it to the thread's flags."""

    def __init__(self) -> None:
        import tms_integrations

        self.saver = tms_integrations.torch_memory_saver
        self._binary_wrapper = BinaryWrapper()
        watch_torch_early()
        _backends.process_default()  # A misspelt variable is refused now, not at the first pause.
        if os.environ.get(settings.DISK_DIR.variable, "").strip():
            # Launchers name one folder for each rank. If it cannot be made, the pause says so.
            with suppress(OSError):
                settings.backup_folder().mkdir(parents=True, exist_ok=True)


class TorchMemorySaver:
    """Every instance works on the process's one set of tags."""

    def __init__(self) -> None:
        self._impl: _TorchMemorySaverImpl | None = None
        # Gone after first use, which is how AReaL tells that the saver has started.
        self._impl_ctor_kwargs: dict[str, str] = {}
        self._hook_mode = "preload"

    @contextmanager
    def region(
        self,
        tag: str = "default",
        enable_cpu_backup: bool = False,
        enable_disk_backup: bool = False,
        cpu_backup_backend: str | None = None,
    ) -> Iterator[None]:
        _backends.check(cpu_backup_backend, enable_cpu_backup)
        with (
            self._ours.region(tag, enable_cpu_backup, enable_disk_backup),
            _backends.chosen(tag, cpu_backup_backend),
        ):
            yield

    @contextmanager
    def cuda_graph(
        self,
        cuda_graph: torch.cuda.CUDAGraph,
        pool: Any = None,
        stream: torch.cuda.Stream | None = None,
        capture_error_mode: str = "global",
        tag: str = "default",
        enable_cpu_backup: bool = False,
        cpu_backup_backend: str | None = None,
    ) -> Iterator[None]:
        _backends.check(cpu_backup_backend, enable_cpu_backup)
        with (
            self._ours.cuda_graph(
                cuda_graph, pool, stream, capture_error_mode, tag, enable_cpu_backup
            ),
            _backends.chosen(tag, cpu_backup_backend),
        ):
            yield

    def disable(self) -> AbstractContextManager[None]:
        return self._ours.disable()

    def pause(self, tag: str | None = None) -> None:
        self._ensure_initialized()
        _transfers.pause(tag)

    def resume(self, tag: str | None = None) -> None:
        self._ensure_initialized()
        _transfers.resume(tag)

    def get_cpu_backup(self, x: torch.Tensor, zero_copy: bool = False) -> torch.Tensor | None:
        """A retained backup is also given after the resume, with the last pause's values."""
        from tms_integrations._memory import read_backup

        self._ensure_initialized()
        return read_backup(x, zero_copy, also_retained=True)

    def set_disk_backup_dir(self, path: str | os.PathLike[str]) -> None:
        self._ensure_initialized()
        _transfers.set_folder(path)

    @property
    def enabled(self) -> bool:
        return True

    @property
    def hook_mode(self) -> str:
        """Setting it changes nothing: regions and graphs use the hook if it is preloaded.

        Megatron sets "torch" on import, also in a trainer that relies on whole-process mode.
        """
        return self._hook_mode

    @hook_mode.setter
    def hook_mode(self, hook_mode: str) -> None:
        if hook_mode not in _HOOK_MODES:
            raise ValueError(f"hook_mode must be 'preload' or 'torch', not {hook_mode!r}.")
        self._hook_mode = hook_mode
        if self._impl is None:
            self._impl_ctor_kwargs["hook_mode"] = hook_mode

    @property
    def memory_margin_bytes(self) -> int:
        return self._ours.memory_margin_bytes

    @memory_margin_bytes.setter
    def memory_margin_bytes(self, value: int) -> None:
        self._ours.memory_margin_bytes = value

    @property
    def retain_cpu_backup(self) -> bool:
        return _transfers.retains()

    @retain_cpu_backup.setter
    def retain_cpu_backup(self, value: bool) -> None:
        _transfers.chosen["retain"] = arguments.switch("retain_cpu_backup", value)

    def _ensure_initialized(self) -> _TorchMemorySaverImpl:
        if self._impl is None:
            self._impl = _TorchMemorySaverImpl()
            vars(self).pop("_impl_ctor_kwargs", None)  # Two threads may both get here.
        return self._impl

    @property
    def _ours(self) -> Saver:
        return self._ensure_initialized().saver
