"""`deferred()` and the object that it gives: pack to disk, move to the GPU."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import replace

import torch

from tms_integrations import _memory, settings
from tms_integrations._base import arguments
from tms_integrations._deferred.loading import load
from tms_integrations._deferred.mode import DeferringMode
from tms_integrations._deferred.places import Group, Slot, places
from tms_integrations._deferred.storages import Shared, placeholders, storages_of
from tms_integrations._deferred.tensors import gather
from tms_integrations._memory import Progress
from tms_integrations._native.archive import Archive
from tms_integrations._native.library import trim_heap
from tms_integrations._torch import allocator, modes
from tms_integrations.errors import MemorySaverError
from tms_integrations.saver import TorchMemorySaver


@contextlib.contextmanager
def deferred() -> Iterator[Held]:
    """Hold what the block puts on a GPU in CPU memory, without starting CUDA.

    Returns:
        A context manager that yields a `Held`, whose `pack()` and `move()` act on those tensors.

    Raises:
        MemorySaverError: The block is inside another `deferred()` block.

    Example:
        >>> with deferred() as held:
        ...     model = torch.nn.Linear(8, 8).cuda()
        >>> held.pack()
        >>> held.move(tag="weights")  # here, or in a forked worker
    """
    group = Group()
    mode = DeferringMode(group)
    mode.start()
    try:
        with mode:
            yield Held(group, mode)
        mode.warn_if_cuda_started()
    finally:
        if mode.deferring:
            mode.stop()
            gather(group)


class Held:
    """The tensors that one `deferred()` block placed on a GPU."""

    def __init__(self, group: Group, mode: DeferringMode) -> None:
        self._group = group
        self._mode = mode
        self._pid = os.getpid()
        self._moved = False
        # Storages that are ready for their tensors. After Ctrl-C, the next call goes on with these.
        self._ready: list[tuple[Shared, torch.UntypedStorage]] = []

    def pack(self, *, progress: Progress | None = None) -> None:
        """Write the tensors to the backup folder, and free their RAM.

        Each storage is written once, however many tensors use it.

        Args:
            progress: Called with the bytes done and the bytes in all.

        Raises:
            BackupError: The folder is full or cannot be used.
            MemorySaverError: The tensors have already been moved.
        """
        arguments.progress(progress)
        self._exchange()
        if self._moved:
            raise MemorySaverError(
                "cannot pack: the tensors were moved. Use pause(tag, backup='disk') on their tag."
            )
        shared = [
            s for s in storages_of(self._group) if s.place.slot is None and s.storage.nbytes()
        ]
        if not shared:
            return
        sizes = [each.storage.nbytes() for each in shared]
        pieces = [(each.storage.data_ptr(), each.storage.nbytes()) for each in shared]
        empty = placeholders(sizes)
        archive = Archive(settings.backup_folder(), len(shared))
        try:
            _memory.run_with_progress("pack", lambda meter: archive.write(pieces, meter), progress)
        except BaseException:
            archive.close()
            raise
        # From here on the slots own the archive: it closes when the last packed tensor is gone.
        for index, storage in enumerate(empty):
            places[storage] = replace(shared[index].place, slot=Slot(archive, index))
        self._ready = list(zip(shared, empty, strict=True))
        shared.clear()
        self._exchange()

    def move(
        self,
        tag: str = "default",
        enable_cpu_backup: bool = False,
        enable_disk_backup: bool = False,
        *,
        device: torch.device | str | int | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Give the tensors real memory, in the region that the first three arguments describe.

        If this fails, nothing has changed. Once it has succeeded, it does nothing.

        Args:
            tag, enable_cpu_backup, enable_disk_backup: As for `TorchMemorySaver.region`.
            device: Where all tensors go, which may be the CPU. By default each goes to the
                device that it reports.
            progress: Called with the bytes done and the bytes in all.

        Raises:
            OutOfMemoryError: The device has no room.
            BackupError: The file that `pack()` wrote is damaged.
            MemorySaverError: CUDA was started before this process was forked, or the device
                does not exist.
        """
        arguments.progress(progress)
        self._exchange()
        if self._moved:
            return
        shared = storages_of(self._group)
        with modes.no_torch_function():
            targets = [each.place.device if device is None else _device(device) for each in shared]
            self._start_cuda({target for target in targets if target.type == "cuda"})
            region = functools.partial(
                TorchMemorySaver().region, tag, enable_cpu_backup, enable_disk_backup
            )
            storages = load(shared, targets, tag, region, progress)
        self._ready, self._moved = list(zip(shared, storages, strict=True)), True
        shared.clear()
        self._exchange()

    def _exchange(self) -> None:
        if self._moved:
            self._mode.stop()
        if self._ready:
            while self._ready:
                Shared.exchange(*self._ready[-1])
                self._ready.pop()
            trim_heap()

    def _start_cuda(self, devices: set[torch.device]) -> None:
        if not devices:
            return
        forked_too_late = (
            "CUDA was started before this process was forked, and a forked process cannot use it "
            "then. In the parent, build the model inside deferred(), and make no torch.cuda call "
            "outside it: even torch.cuda.is_available() starts the driver, unless "
            "PYTORCH_NVML_BASED_CUDA_CHECK=1 is set."
        )
        if allocator.forked_after_cuda_started():
            raise MemorySaverError(f"cannot move: {forked_too_late}")
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:  # the latter from a CPU-only torch
            # The driver's answer in a forked child, if something other than torch started it.
            if os.getpid() != self._pid and "initialization" in str(error):
                raise MemorySaverError(f"cannot move: {forked_too_late}") from error
            raise MemorySaverError(
                f"cannot move: CUDA does not start ({error}). To go on without a GPU, call "
                "move(device='cpu')."
            ) from error
        for device in devices:
            if (device.index or 0) >= torch.cuda.device_count():
                raise MemorySaverError(
                    f"cannot move to {device}: this process sees {torch.cuda.device_count()} "
                    "GPU(s). Choose one with move(device=...)."
                )


def _device(device: torch.device | str | int) -> torch.device:
    try:
        parsed = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device must be a CUDA device or the CPU, not {device!r}") from error
    if parsed.type not in ("cuda", "cpu"):
        raise ValueError(f"device must be a CUDA device or the CPU, not {device!r}")
    return parsed
