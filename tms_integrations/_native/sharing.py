"""The core's calls for memory that two processes map. A range is an address and a size."""

import ctypes
from collections.abc import Sequence

from tms_integrations._native import abi
from tms_integrations._native.library import array, check, core

Range = tuple[int, int]


def hold(ranges: Sequence[Range]) -> list[Range]:
    """Keep the slabs under these ranges as they are, and return each range's window."""
    windows = (abi.Range * len(ranges))()
    check(core().tmsi_hold(*array(abi.Range, ranges), windows))
    return [(window.address, window.size) for window in windows]


def let_go(windows: Sequence[Range]) -> None:
    check(core().tmsi_let_go(*array(abi.Range, windows)))


def export(windows: Sequence[Range]) -> tuple[list[int], list[int]]:
    """A descriptor and a size for each slab of the first few windows. Close the descriptors."""
    descriptors, sizes = (ctypes.c_int32 * abi.MAX_EXPORTS)(), (ctypes.c_uint64 * abi.MAX_EXPORTS)()
    count = ctypes.c_size_t()
    check(core().tmsi_export(*array(abi.Range, windows), descriptors, sizes, ctypes.byref(count)))
    return descriptors[: count.value], sizes[: count.value]


def import_window(device: int, descriptors: list[int], sizes: list[int], writable: bool) -> int:
    """Map the slabs of one window, and return its address in this process."""
    address = ctypes.c_uint64()
    slabs = array(ctypes.c_int32, descriptors)[0], *array(ctypes.c_uint64, sizes)
    check(core().tmsi_import(device, *slabs, writable, ctypes.byref(address)))
    return address.value


def unimport(address: int) -> None:
    """Unmap a window, unless that has been done."""
    check(core().tmsi_unimport(address), allow=abi.NOT_OURS)


def is_imported(address: int) -> bool:
    return bool(core().tmsi_is_imported(address))
