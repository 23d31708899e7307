"""The functions of upstream's C library, with the types that ctypes gives and takes.

The overlay offers this module as `_binary_wrapper.cdll`, and the preloaded hook exports each
function to C (core_native/hook/upstream_functions.c). Tag, backup and backend are those of the
calling thread's raw allocations.
"""

import ctypes
import functools
import os
from typing import Any

from tms_integrations._base import arguments
from tms_integrations._native import preload, registry, transfers
from tms_integrations.compat import _backends, _transfers

_lent: dict[tuple[int, int], Any] = {}  # backups whose address C has been given, until a transfer


def call_from_c(name: str, values: tuple[Any, ...]) -> int:
    """Gives any result as an int: 0 for None, and the address of a string."""
    result = globals()[name](*values)
    return ctypes.addressof(_c_string(result)) if isinstance(result, bytes) else int(result or 0)


_c_string = functools.cache(ctypes.create_string_buffer)  # the cache keeps each string valid


def tms_set_interesting_region(interesting: bool) -> None:
    preload.set_managed(bool(interesting))


def tms_get_interesting_region() -> bool:
    return preload.managed()


def tms_set_current_tag(tag: bytes) -> None:
    preload.set_zone(registry.zone(arguments.tag(tag.decode()), preload.current()[1]))


def tms_get_current_tag() -> bytes:
    return preload.current()[0].encode()


def _set_backup(kind: str, on: bool) -> None:
    tag, before = preload.current()
    preload.set_zone(registry.zone(tag, kind if on else "none" if before == kind else before))


def tms_set_enable_cpu_backup(on: bool) -> None:
    _set_backup("host", on)


def tms_get_enable_cpu_backup() -> bool:
    return preload.current()[1] == "host"


def tms_set_enable_disk_backup(on: bool) -> None:
    _set_backup("disk", on)


def tms_get_enable_disk_backup() -> bool:
    return preload.current()[1] == "disk"


def tms_set_cpu_backup_backend(backend: bytes) -> None:
    _backends.check(backend.decode(), enable_cpu_backup=True)
    _backends.choose(preload.current()[0], backend.decode())


def tms_get_cpu_backup_backend() -> bytes:
    return _backends.current().encode()


def tms_set_retain_cpu_backup(on: bool) -> None:
    _transfers.chosen["retain"] = bool(on)


def tms_get_retain_cpu_backup() -> bool:
    return _transfers.retains()


def tms_set_disk_backup_dir(path: bytes) -> None:
    _transfers.set_folder(os.fsdecode(path))


def set_memory_margin_bytes(nbytes: int) -> None:
    from tms_integrations import torch_memory_saver

    torch_memory_saver.memory_margin_bytes = nbytes


def tms_pause(tag: bytes | None) -> int:
    _lent.clear()
    _transfers.pause(tag.decode() if tag else None)
    return 0


def tms_resume(tag: bytes | None) -> int:
    _transfers.resume(tag.decode() if tag else None)
    _lent.clear()
    return 0


def tms_get_cpu_backup_pointer(address: int, nbytes: int) -> int | None:
    """The address of the backup, or of a copy where it is packed or on disk. None without one."""
    buffer = _lent.get((address, nbytes)) or transfers.view_backup(address, nbytes)
    if buffer is None:
        buffer = ctypes.create_string_buffer(nbytes)
        if not transfers.read_backup(address, nbytes, ctypes.addressof(buffer)):
            return None
    _lent[address, nbytes] = buffer
    return ctypes.addressof(buffer)
