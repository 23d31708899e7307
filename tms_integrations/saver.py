"""The saver: regions of memory that are paused and resumed by tag."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch

from tms_integrations import (
    _backups,
    _checks,
    _graphs,
    _native,
    _preload,
    _regions,
    _stats,
    settings,
)
from tms_integrations._guards import paused_ops
from tms_integrations._moves import Progress
from tms_integrations._runtime import runtime
from tms_integrations._stats import Stats, TagStats

__all__ = ["Stats", "TagStats", "TorchMemorySaver", "torch_memory_saver"]

_Backup = Literal["host", "disk", "none"]


def _apply_guard_setting() -> None:
    if settings.GUARD.get():
        paused_ops.guard_process()


class TorchMemorySaver:
    """Releases and restores physical memory at fixed addresses. All instances share one state."""

    @contextlib.contextmanager
    def region(
        self,
        tag: str = "default",
        enable_cpu_backup: bool = False,
        enable_disk_backup: bool = False,
        *,
        device: torch.device | str | int | None = None,
    ) -> Iterator[None]:
        """Tensors that this thread makes on `device` inside the block belong to `tag`.

        Their contents survive a pause only with a backup. `device` defaults to the current CUDA
        device, or to the CPU where there is no GPU.
        """
        tag = _checks.tag(tag)
        keep = _checks.keep(enable_cpu_backup, enable_disk_backup)
        _native.require_owner()
        _apply_guard_setting()
        with _regions.region(tag, keep, _checks.device(device)):
            yield

    def cuda_graph(
        self,
        cuda_graph: torch.cuda.CUDAGraph,
        pool: Any = None,
        stream: torch.cuda.Stream | None = None,
        capture_error_mode: str = "global",
        tag: str = "cuda_graph",
        enable_cpu_backup: bool = False,
        *,
        check_input_liveness: bool = False,
    ) -> AbstractContextManager[None]:
        """`torch.cuda.graph`, with the graph's memory under `tag`.

        A replay raises PausedMemoryError while that tag is paused. With `check_input_liveness`,
        it also raises if a tensor that the graph reads has been freed, moved or paused.
        """
        return _graphs.capture(
            cuda_graph,
            pool,
            stream,
            capture_error_mode,
            _checks.tag(tag),
            _checks.switch("enable_cpu_backup", enable_cpu_backup),
            _checks.switch("check_input_liveness", check_input_liveness),
        )

    def graph_pool(self, tag: str = "cuda_graph") -> Any:
        """The handle of the tag's shared graph pool, for `pool=` of any capture."""
        return _graphs.graph_pool(_checks.tag(tag))

    def disable(self) -> AbstractContextManager[None]:
        """Inside, this thread's allocations are ordinary ones, which CUDA IPC can export."""
        return _regions.disable()

    def guard(self) -> AbstractContextManager[None]:
        """Inside, an operation on a paused tensor raises PausedMemoryError."""
        return paused_ops.guard()

    def pause(
        self,
        tag: str | None = None,
        *,
        backup: _Backup | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Wait for the device, then release the memory of `tag`, or of all tags.

        `backup` overrides the regions' choice for this pause. `progress` is called with the bytes
        done and the bytes to do.
        """
        keep = _checks.backup(backup)
        _apply_guard_setting()
        runtime.pause(dict.fromkeys(runtime.select(tag), keep), progress=progress)

    def resume(
        self, tag: str | None = None, *, timeout: float = 0, progress: Progress | None = None
    ) -> None:
        """Restore `tag`, or all tags, waiting up to `timeout` seconds for memory to come free."""
        runtime.resume(runtime.select(tag), timeout=timeout, progress=progress)

    def resume_async(self, tag: str | None = None, *, timeout: float = 0) -> "Future[None]":
        """`resume` in the background. The memory may be used once `result()` has returned."""
        return runtime.resume_async(runtime.select(tag), timeout=timeout)

    def prepare(self, tag: str | None = None, *, backup: _Backup | None = None) -> "Future[None]":
        """Get the backup's memory ready in the background, so that the first pause is quick."""
        return runtime.prepare(dict.fromkeys(runtime.select(tag), _checks.backup(backup)))

    def stats(self) -> Stats:
        """Each tag's figures, and the GPU memory that no tag holds. Print it for a table."""
        return _stats.collect()

    def get_cpu_backup(self, tensor: torch.Tensor, zero_copy: bool = False) -> torch.Tensor | None:
        """A paused tensor's values, or None if it is active or its contents were not kept.

        `zero_copy` gives a view of the backup where that is unpacked and in host memory, and a
        copy elsewhere. Do not write to it.
        """
        return _backups.get_cpu_backup(tensor, _checks.switch("zero_copy", zero_copy))

    @property
    def retain_cpu_backup(self) -> bool:
        """Whether backups outlast a resume, which makes later pauses quick."""
        return settings.RETAIN.get()

    @retain_cpu_backup.setter
    def retain_cpu_backup(self, value: bool) -> None:
        settings.RETAIN.override(_checks.switch("retain_cpu_backup", value))

    @property
    def memory_margin_bytes(self) -> int:
        """An allocation under a tag fails if it would leave less than this free on the GPU."""
        return runtime.margin_bytes

    @memory_margin_bytes.setter
    def memory_margin_bytes(self, value: int) -> None:
        runtime.margin_bytes = _checks.size("memory_margin_bytes", value)
        _native.set_margin(runtime.margin_bytes)

    @property
    def hook_mode(self) -> str:
        """With "torch", regions hold torch's tensors; with "preload", raw cudaMalloc calls too."""
        return runtime.hook_mode or ("preload" if _preload.loaded() else "torch")

    @hook_mode.setter
    def hook_mode(self, value: str) -> None:
        runtime.hook_mode = _checks.choice("hook_mode", value, ("torch", "preload"))

    @property
    def enabled(self) -> bool:
        """False only for the no-op adapter."""
        return True

    def check_validity(self, caller_name: str) -> None:
        """Warn that `caller_name` will save no memory, if this is the no-op adapter."""

    def configure_subprocess(self) -> AbstractContextManager[None]:
        """In hook_mode "preload", processes started inside get the hook. Else none needs it."""
        if self.hook_mode == "preload":
            return _preload.configure_subprocess()
        return contextlib.nullcontext()


torch_memory_saver = TorchMemorySaver()
