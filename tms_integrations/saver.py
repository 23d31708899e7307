"""The saver: regions of memory that are paused and resumed by tag."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch

from tms_integrations import _memory, settings
from tms_integrations._base import arguments
from tms_integrations._guards import paused_ops, replay
from tms_integrations._memory import Progress, Stats, TagStats
from tms_integrations._native import preload, registry
from tms_integrations._torch.compiler import never_compiled, never_compiled_block

__all__ = ["Stats", "TagStats", "TorchMemorySaver", "torch_memory_saver"]

_Backup = Literal["host", "disk", "none"]


class TorchMemorySaver:
    """Releases and restores physical memory at fixed addresses. All instances share one state.

    A call that raises has changed nothing, and can be made again. Besides the errors that each
    method lists, a bad argument is a ValueError or a TypeError, and a call in a forked child is a
    MemorySaverError.

    Example:
        >>> with torch_memory_saver.region("weights", enable_cpu_backup=True):
        ...     weights = torch.ones(1024, device="cuda")
        >>> torch_memory_saver.pause("weights")  # another process can now have the memory
        >>> torch_memory_saver.resume("weights")  # same address, same bits
    """

    @never_compiled_block
    def region(
        self,
        tag: str = "default",
        enable_cpu_backup: bool = False,
        enable_disk_backup: bool = False,
        *,
        device: torch.device | str | int | None = None,
    ) -> Iterator[None]:
        """Put the tensors that this thread makes inside the block under a tag.

        Args:
            tag: The name by which the memory is paused and resumed.
            enable_cpu_backup: Keep the contents in host memory during a pause.
            enable_disk_backup: Keep them on disk. With neither backup, a pause drops them.
            device: The device whose tensors the region holds. By default the current CUDA device,
                or the CPU where there is no GPU.

        Returns:
            A context manager. Regions nest, and the innermost one wins.

        Raises:
            PausedMemoryError: The tag is paused.
            MemorySaverError: This set-up of torch cannot be paused.
        """
        tag = arguments.tag(tag)
        backup = arguments.backup_kind(enable_cpu_backup, enable_disk_backup)
        registry.require_owner()
        paused_ops.apply_setting()
        with _memory.region(tag, backup, _memory.device_number(device)):
            yield

    @never_compiled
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
        """Capture a graph as `torch.cuda.graph` does, with its memory under a tag.

        Afterwards, `cuda_graph.replay()` raises PausedMemoryError while that tag is paused.

        Args:
            cuda_graph, pool, stream, capture_error_mode: As for `torch.cuda.graph`.
            tag: The tag of the graph's outputs and scratch memory.
            enable_cpu_backup: Keep that memory's contents during a pause.
            check_input_liveness: Make a replay raise if a tensor from outside that the graph uses
                has been freed, moved or paused.

        Returns:
            A context manager, inside which work is captured.

        Raises:
            PausedMemoryError: The tag is paused.
            MemorySaverError: This thread is already capturing.
        """
        tag = arguments.tag(tag)
        backup = arguments.switch("enable_cpu_backup", enable_cpu_backup)
        check_inputs = arguments.switch("check_input_liveness", check_input_liveness)
        capture = _memory.capture(cuda_graph, pool, stream, capture_error_mode, tag, backup)
        return replay.checked(capture, cuda_graph, tag, check_inputs)

    @never_compiled
    def graph_pool(self, tag: str = "cuda_graph") -> Any:
        """Return the handle of a tag's shared graph pool, for `pool=` of any capture.

        Args:
            tag: The tag of the pool's memory.

        Raises:
            ValueError: There is no GPU.
        """
        return _memory.graph_pool(arguments.tag(tag))

    @never_compiled_block
    def disable(self) -> Iterator[None]:
        """Allocate ordinary memory, whatever region is open or tag is paused.

        Returns:
            A context manager. This thread's tensors inside it belong to no tag.
        """
        with _memory.disable():
            yield

    def guard(self) -> AbstractContextManager[None]:
        """Turn a use of paused memory into a Python error, at some cost for every operation.

        Returns:
            A context manager. Inside it, an operation on a paused tensor raises PausedMemoryError.
        """
        return paused_ops.guard()

    @never_compiled
    def pause(
        self,
        tag: str | None = None,
        *,
        backup: _Backup | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Wait for the device, update the backup, and free the memory for other processes.

        Args:
            tag: The tag to pause, or None for all. A paused tag stays as it is, and an unknown
                one gets a warning.
            backup: Where to keep the contents this time, in place of what the regions chose.
            progress: Called on this thread with the bytes done and the bytes in all.

        Raises:
            BackupError: There is no room for the backup.
            MemorySaverError: A region of the tag is open, or a graph is being captured.
        """
        kind = arguments.backup(backup)
        paused_ops.apply_setting()
        _memory.pause(dict.fromkeys(_memory.select(tag), kind), progress=progress)

    @never_compiled
    def resume(
        self, tag: str | None = None, *, timeout: float = 0, progress: Progress | None = None
    ) -> None:
        """Map memory at the same addresses again, and restore the contents that were kept.

        Args:
            tag: The tag to resume, or None for all. An active tag stays as it is.
            timeout: How many seconds to wait for GPU memory to come free.
            progress: Called on this thread with the bytes done and the bytes in all.

        Raises:
            OutOfMemoryError: The GPU has no room.
            BackupError: A backup on disk is damaged.
            MemorySaverError: This thread is capturing a graph.
        """
        _memory.resume(_memory.select(tag), timeout=timeout, progress=progress)

    @never_compiled
    def resume_async(self, tag: str | None = None, *, timeout: float = 0) -> "Future[None]":
        """Resume in the background.

        Args:
            tag, timeout: As for `resume`.

        Returns:
            A future. Use the memory once its `result()` has returned. That call raises the errors
            of `resume`. While it waits for room, `cancel()` leaves the tag paused.
        """
        return _memory.resume_async(_memory.select(tag), timeout=timeout)

    @never_compiled
    def prepare(self, tag: str | None = None, *, backup: _Backup | None = None) -> "Future[None]":
        """Take the backup's memory in the background, so that the first pause is quick.

        Args:
            tag, backup: As for the `pause` that will follow.

        Returns:
            A future, which you need not wait for. If there is no room, a warning is logged and
            its `result()` raises BackupError.
        """
        return _memory.prepare(dict.fromkeys(_memory.select(tag), arguments.backup(backup)))

    @never_compiled
    def stats(self, *, largest: int = 0) -> Stats:
        """Find out who holds this process's GPU memory.

        Args:
            largest: Also name this many of the largest tensors outside any tag. That looks at
                every Python object, so it is slow.

        Returns:
            Each tag's figures, and the memory that no tag holds. It prints as a table.
        """
        return _memory.stats(arguments.count("largest", largest))

    @never_compiled
    def get_cpu_backup(self, tensor: torch.Tensor, zero_copy: bool = False) -> torch.Tensor | None:
        """Read a paused tensor's values from its backup.

        Args:
            tensor: A dense tensor under a tag.
            zero_copy: Give a view of the backup, if that is unpacked and in host memory, in place
                of a copy. Do not write to it.

        Returns:
            A CPU tensor, or None if `tensor` is active or its contents were dropped.

        Raises:
            ValueError: The tensor is sparse, or belongs to no tag.
            BackupError: A backup on disk is damaged.
        """
        return _memory.read_backup(tensor, arguments.switch("zero_copy", zero_copy))

    @property
    def retain_cpu_backup(self) -> bool:
        """Whether backups outlast a resume, which makes later pauses quick. Can be set."""
        return settings.RETAIN.get()

    @retain_cpu_backup.setter
    def retain_cpu_backup(self, value: bool) -> None:
        settings.RETAIN.override(arguments.switch("retain_cpu_backup", value))

    @property
    def memory_margin_bytes(self) -> int:
        """An allocation under a tag fails if it would leave less than this free. Can be set."""
        return _memory.process_choices.margin_bytes

    @memory_margin_bytes.setter
    def memory_margin_bytes(self, value: int) -> None:
        _memory.process_choices.margin_bytes = arguments.size("memory_margin_bytes", value)
        registry.set_margin(self.memory_margin_bytes)

    @property
    def hook_mode(self) -> str:
        """With "torch", regions hold torch's tensors; with "preload", raw cudaMalloc calls too."""
        return _memory.process_choices.hook_mode or ("preload" if preload.loaded() else "torch")

    @hook_mode.setter
    def hook_mode(self, value: str) -> None:
        mode = arguments.choice("hook_mode", value, ("torch", "preload"))
        _memory.process_choices.hook_mode = mode

    @property
    def enabled(self) -> bool:
        """False only for the no-op adapter."""
        return True

    def check_validity(self, caller_name: str) -> None:
        """Log a warning if this is the no-op adapter.

        Args:
            caller_name: What the warning names as saving no memory.
        """

    def configure_subprocess(self) -> AbstractContextManager[None]:
        """Preload the hook into child processes, if `hook_mode` is "preload".

        Returns:
            A context manager, inside which to start them. In "torch" mode it does nothing.
        """
        if self.hook_mode == "preload":
            return preload.configure_subprocess()
        return contextlib.nullcontext()


torch_memory_saver = TorchMemorySaver()
