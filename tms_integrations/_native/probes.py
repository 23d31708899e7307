"""What the core finds on this machine. No probe makes a CUDA context."""

import ctypes
import itertools
import os
from ctypes import byref, c_int32, c_uint64
from typing import NamedTuple

from tms_integrations._native.library import check, core, last_error


class Probe(NamedTuple):
    driver_version: int | None
    driver_error: str | None
    devices: list[tuple[str, bool]]
    nvrtc: str | None
    nvrtc_error: str | None


class FolderProbe(NamedTuple):
    direct_io: bool
    in_memory: bool
    free_bytes: int


def probe() -> Probe:
    version, count, major, minor, has_vmm = (c_int32() for _ in range(5))
    driver_error = last_error() if core().tmsi_probe_driver(byref(version), byref(count)) else None
    devices = []
    for device in range(count.value):
        name = ctypes.create_string_buffer(256)
        check(core().tmsi_probe_device(device, name, len(name), byref(has_vmm)))
        devices.append((name.value.decode(errors="replace"), bool(has_vmm)))
    nvrtc_error = last_error() if core().tmsi_probe_nvrtc(byref(major), byref(minor)) else None
    nvrtc = None if nvrtc_error else f"{major.value}.{minor.value}"
    return Probe(version.value or None, driver_error, devices, nvrtc, nvrtc_error)


def host_limits() -> dict[str, int]:
    """The bytes that each limit leaves, by a phrase such as "in the system"."""
    limits: dict[str, int] = {}
    place, left = ctypes.create_string_buffer(4096), c_uint64()
    for index in itertools.count():
        check(core().tmsi_probe_host_limit(index, place, len(place), byref(left)))
        if not place.value:
            break
        limits[os.fsdecode(place.value)] = left.value
    return limits


def booked_bytes() -> int:
    """What this machine's pauses are about to take. Raises BackupError if that cannot be seen."""
    booked = c_uint64()
    check(core().tmsi_probe_bookings(byref(booked)))
    return booked.value


def probe_folder(folder: str | os.PathLike[str]) -> FolderProbe:
    direct, in_memory, free = c_int32(), c_int32(), c_uint64()
    check(core().tmsi_probe_folder(os.fsencode(folder), *map(byref, (direct, in_memory, free))))
    return FolderProbe(bool(direct), bool(in_memory), free.value)
