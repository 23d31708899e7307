"""The core's archives, in which deferred tensors wait on disk."""

import ctypes
import os
import weakref
from collections.abc import Sequence

from tms_integrations._native import abi
from tms_integrations._native.library import array, check, core


class Archive:
    """An unnamed file that is written once, and read by this process or its forks."""

    def __init__(self, folder: os.PathLike[str], pieces: int) -> None:
        self.pieces = pieces
        self._handle = ctypes.c_void_p()
        check(core().tmsi_archive_open(os.fsencode(folder), ctypes.byref(self._handle)))
        self.close = weakref.finalize(self, core().tmsi_archive_close, self._handle)

    def _open_handle(self) -> ctypes.c_void_p:
        if not self.close.alive:
            raise ValueError("the archive is closed")
        return self._handle

    def write(self, pieces: Sequence[tuple[int, int]], meter: abi.Meter | None) -> None:
        check(core().tmsi_archive_write(self._open_handle(), *array(abi.Range, pieces), meter))

    def read(self, addresses: Sequence[int], device: int, meter: abi.Meter | None) -> None:
        """Read each piece to its address on `device`. A piece whose address is 0 is skipped."""
        targets = array(ctypes.c_uint64, addresses)
        check(core().tmsi_archive_read(self._open_handle(), *targets, device, meter))
