"""The functions of upstream's C library that frameworks call, with the types that ctypes gives."""

from __future__ import annotations

from tms_integrations._native import preload

from . import _backends


class _Library:
    """All of these are about the calling thread. slime uses them to keep DeepEP's buffers out."""

    def tms_set_interesting_region(self, interesting: bool) -> None:
        preload.set_managed(bool(interesting))

    def tms_get_interesting_region(self) -> bool:
        return preload.managed()

    def tms_get_current_tag(self) -> bytes:
        return preload.current()[0].encode()

    def tms_get_enable_cpu_backup(self) -> bool:
        return preload.current()[1] == "host"

    def tms_get_enable_disk_backup(self) -> bool:
        return preload.current()[1] == "disk"

    def tms_get_cpu_backup_backend(self) -> bytes:
        return _backends.current().encode()


class BinaryWrapper:
    def __init__(self) -> None:
        self.cdll = _Library()
