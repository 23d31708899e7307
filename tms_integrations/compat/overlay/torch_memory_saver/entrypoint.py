"""Upstream's ``TorchMemorySaver``: its signatures and defaults, over ours."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tms_integrations import settings
from tms_integrations._base import arguments

from . import _backends
from .binary_wrapper import BinaryWrapper

if TYPE_CHECKING:
    import torch

    from tms_integrations._memory import Options
    from tms_integrations.saver import TorchMemorySaver as Saver

_HOOK_MODES = ("preload", "torch")
# Options that the program has set through the overlay. They go with the overlay's calls alone, so
# that an engine in the same process keeps its own.
_chosen: dict[str, Any] = {}


def _options(tags: list[str]) -> Options:
    """The settings, with upstream's defaults. Unpacked backups allow zero-copy views."""
    from tms_integrations._memory import Options

    upstream = Options.from_settings()._replace(
        retain=settings.RETAIN.get(default=False),
        pack=settings.PACK.get(default=False),
        pin=settings.PIN.get(default=_backends.all_pinned(tags)),
    )
    return upstream._replace(**_chosen)


class _TorchMemorySaverImpl:
    """Exists once the saver has been used. Frameworks reach through it to the thread's flags."""

    def __init__(self) -> None:
        import tms_integrations

        self.saver = tms_integrations.torch_memory_saver
        self._binary_wrapper = BinaryWrapper()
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

    @contextmanager
    def disable(self) -> Iterator[None]:
        with self._ours.disable():
            yield

    def pause(self, tag: str | None = None) -> None:
        from tms_integrations import _memory
        from tms_integrations._guards import paused_ops

        self._ensure_initialized()
        paused_ops.apply_setting()
        tags = _memory.select(tag or None)
        _memory.pause(dict.fromkeys(tags), options=_options(tags))

    def resume(self, tag: str | None = None) -> None:
        from tms_integrations import _memory

        self._ensure_initialized()
        tags = _memory.select(tag or None)
        _memory.resume(tags, options=_options(tags))

    def get_cpu_backup(self, x: torch.Tensor, zero_copy: bool = False) -> torch.Tensor | None:
        """A retained backup is also given after the resume, with the last pause's values."""
        from tms_integrations._memory import read_backup

        self._ensure_initialized()
        return read_backup(x, zero_copy, also_retained=True)

    def set_disk_backup_dir(self, path: str | os.PathLike[str]) -> None:
        self._ensure_initialized()
        if not os.fspath(path):
            raise ValueError("The disk backup folder cannot be an empty path.")
        folder = Path(path).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        _chosen["folder"] = folder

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
        return bool(_chosen.get("retain", settings.RETAIN.get(default=False)))

    @retain_cpu_backup.setter
    def retain_cpu_backup(self, value: bool) -> None:
        _chosen["retain"] = arguments.switch("retain_cpu_backup", value)

    def _ensure_initialized(self) -> _TorchMemorySaverImpl:
        if self._impl is None:
            self._impl = _TorchMemorySaverImpl()
            vars(self).pop("_impl_ctor_kwargs", None)  # Two threads may both get here.
        return self._impl

    @property
    def _ours(self) -> Saver:
        return self._ensure_initialized().saver
