"""The calls into the native libraries, declared in core_native/include/tmsi.h.

The core is loaded at first use. ctypes releases the GIL for each call.
"""

import contextlib
import ctypes
import functools
import logging
import os
import weakref
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int32, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

from tms_integrations import _locate, settings

CPU = -1
NO_ZONE = -1
MAX_TAG_BYTES = 255
_KEEPS = ("none", "host", "disk", "graph")
_INVALID, _OUT_OF_MEMORY, _BACKUP, _NOT_OURS, _NO_BACKUP = 1, 2, 3, 6, 7

logger = logging.getLogger("tms_integrations")


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Request(ctypes.Structure):
    _fields_ = _fields(c_int32, "tag keep")


class _Range(ctypes.Structure):
    _fields_ = _fields(c_uint64, "address size")


class _Options(ctypes.Structure):
    _fields_ = (
        ("folder", c_char_p),
        ("host_limit", c_uint64),
        *_fields(c_int32, "skip_unchanged pack pin retain poison"),
    )


class _Segment(ctypes.Structure):
    _fields_ = (*_fields(c_uint64, "address size"), *_fields(c_int32, "tag device paused"))


class Meter(ctypes.Structure):
    """The core writes it during a move, for another thread to read."""

    _fields_ = _fields(c_uint64, "done total")


class TagBytes(ctypes.Structure):
    _fields_ = (
        *_fields(c_uint64, "size_bytes device_bytes host_bytes disk_bytes last_move_bytes"),
        ("cpu_bytes", c_uint64),
        *_fields(c_int32, "paused undefined"),
    )


class Segment(NamedTuple):
    address: int
    size: int
    tag: str
    device: int
    paused: bool


class Probe(NamedTuple):
    driver_version: int | None
    driver_error: str | None
    devices: list[tuple[str, bool]]
    nvrtc: str | None
    nvrtc_error: str | None
    host_available_bytes: int


class FolderProbe(NamedTuple):
    direct_io: bool
    in_memory: bool
    free_bytes: int


_OUT = c_void_p  # any pointer that is passed by reference
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "last_error": (c_char_p,),
    "next_note": (c_char_p, _OUT),
    "require_owner": (c_int32,),
    "tag": (c_int32, c_char_p, _OUT),
    "tag_name": (c_char_p, c_int32),
    "tag_stats": (c_int32, c_int32, POINTER(TagBytes)),
    "keep_graphs": (c_int32, c_int32),
    "set_margin": (None, c_uint64),
    "segments": (c_int32, POINTER(_Segment), c_size_t, _OUT),
    "segment_at": (c_int32, c_uint64, POINTER(_Segment)),
    "owns": (c_int32, c_uint64),
    "pause": (
        c_int32,
        POINTER(_Request),
        c_size_t,
        POINTER(_Range),
        c_size_t,
        _OUT,
        POINTER(Meter),
    ),
    "resume": (c_int32, POINTER(c_int32), c_size_t, _OUT, POINTER(Meter)),
    "prepare": (c_int32, POINTER(_Request), c_size_t, _OUT),
    "backup_read": (c_int32, c_uint64, c_size_t, c_void_p),
    "backup_view": (c_int32, c_uint64, c_size_t, _OUT, _OUT),
    "backup_end_lease": (None, c_void_p),
    "set_nvrtc": (c_int32, c_char_p),
    "warm": (c_int32, c_int32),
    "torch_alloc_callback": (c_void_p, c_int32),
    "torch_free_callback": (c_void_p, c_int32),
    "hook_cpu_allocator": (c_int32,),
    "route_cpu": (c_int32, c_int32),
    "archive_open": (c_int32, c_char_p, _OUT),
    "archive_write": (c_int32, c_void_p, POINTER(_Range), c_size_t, POINTER(Meter)),
    "archive_read": (c_int32, c_void_p, POINTER(c_uint64), c_size_t, c_int32, POINTER(Meter)),
    "archive_close": (None, c_void_p),
    "probe_driver": (c_int32, _OUT, _OUT),
    "probe_device": (c_int32, c_int32, c_char_p, c_size_t, _OUT),
    "probe_nvrtc": (c_int32, _OUT, _OUT),
    "probe_host": (c_int32, _OUT),
    "probe_folder": (c_int32, c_char_p, _OUT, _OUT, _OUT),
}


@functools.cache
def _core() -> ctypes.CDLL:
    try:
        core = ctypes.CDLL(str(_locate.CORE))
    except OSError as error:
        from tms_integrations.errors import MemorySaverError

        raise MemorySaverError(
            f"the native core did not load: {error}. Install the package with pip, and do not "
            "import it from a checkout that has not been built"
        ) from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(core, f"tmsi_{name}")
        function.restype, function.argtypes = result, arguments
    *needed, nvrtc = _locate.nvrtc() or [""]
    for library in needed:
        with contextlib.suppress(OSError):  # NVRTC's own error will say what is wrong
            ctypes.CDLL(library)
    core.tmsi_set_nvrtc(os.fsencode(nvrtc))
    return core


def _last_error() -> str:
    return os.fsdecode(_core().tmsi_last_error())


def _check(status: int) -> None:
    """Log what the core has to say, and raise if the call failed."""
    message = _last_error() if status else ""
    is_warning = c_int32()
    while note := _core().tmsi_next_note(byref(is_warning)):
        logger.log(logging.WARNING if is_warning else logging.DEBUG, "%s", os.fsdecode(note))
    if status:
        from tms_integrations import errors

        kinds: dict[int, type[Exception]] = {
            _INVALID: ValueError,
            _NOT_OURS: ValueError,
            _OUT_OF_MEMORY: errors.OutOfMemoryError,
            _BACKUP: errors.BackupError,
        }
        raise kinds.get(status, errors.MemorySaverError)(message)


def _array(kind: Any, items: Sequence[Any]) -> tuple[Any, int]:
    return (kind * len(items))(*items), len(items)


def _options() -> Any:
    limit = settings.HOST_LIMIT.get()
    switches = (settings.SKIP_UNCHANGED, settings.PACK, settings.PIN, settings.RETAIN)
    return byref(
        _Options(
            os.fsencode(settings.backup_folder()),
            2**64 - 1 if limit is None else min(limit, 2**64 - 1),
            *(switch.get() for switch in (*switches, settings.POISON)),
        )
    )


def _requests(plan: dict[str, str | None]) -> tuple[Any, int]:
    rows = [(tag_id(tag), -1 if keep is None else _KEEPS.index(keep)) for tag, keep in plan.items()]
    return _array(_Request, rows)


def tag_id(tag: str) -> int:
    """Makes the tag if it is new. Raises in a forked child."""
    number = c_int32()
    _check(_core().tmsi_tag(tag.encode(), byref(number)))
    return number.value


def require_owner() -> None:
    """Raises in a forked child. Call it before taking a lock, which may be held there for ever."""
    _check(_core().tmsi_require_owner())


def tag_names() -> list[str]:
    names: list[str] = []
    while name := _core().tmsi_tag_name(len(names)):
        names.append(name.decode())
    return names


def tag_bytes(tag: str) -> TagBytes:
    found = TagBytes()
    _check(_core().tmsi_tag_stats(tag_id(tag), found))
    return found


def zone(tag: str, keep: str) -> int:
    return tag_id(tag) * len(_KEEPS) + _KEEPS.index(keep)


def zone_parts(number: int) -> tuple[str, str]:
    tag, keep = divmod(number, len(_KEEPS))
    return _core().tmsi_tag_name(tag).decode(), _KEEPS[keep]


def keep_graphs(tag: str) -> None:
    _check(_core().tmsi_keep_graphs(tag_id(tag)))


def set_margin(nbytes: int) -> None:
    _core().tmsi_set_margin(nbytes)


def _segment(raw: _Segment) -> Segment:
    tag = _core().tmsi_tag_name(raw.tag).decode()
    return Segment(raw.address, raw.size, tag, raw.device, bool(raw.paused))


def segments() -> list[Segment]:
    count = c_size_t(0)
    while True:
        found = (_Segment * count.value)()
        _check(_core().tmsi_segments(found, len(found), byref(count)))
        if count.value <= len(found):
            return [_segment(raw) for raw in found[: count.value]]


def segment_at(address: int) -> Segment | None:
    raw = _Segment()
    status = _core().tmsi_segment_at(address, raw)
    if status not in (0, _NOT_OURS):
        _check(status)
    return None if status else _segment(raw)


def owns(address: int) -> bool:
    return bool(_core().tmsi_owns(address))


def pause(
    plan: dict[str, str | None], discard: Sequence[tuple[int, int]], meter: Meter | None
) -> None:
    ranges = _array(_Range, [tuple(piece) for piece in discard])
    _check(_core().tmsi_pause(*_requests(plan), *ranges, _options(), meter))


def resume(tags: Sequence[str], meter: Meter | None) -> None:
    _check(_core().tmsi_resume(*_array(c_int32, [tag_id(tag) for tag in tags]), _options(), meter))


def prepare(plan: dict[str, str | None]) -> None:
    _check(_core().tmsi_prepare(*_requests(plan), _options()))


def read_backup(address: int, nbytes: int, destination: int) -> bool:
    """False if those contents have no current backup."""
    status = _core().tmsi_backup_read(address, nbytes, destination)
    if status != _NO_BACKUP:
        _check(status)
    return not status


def view_backup(address: int, nbytes: int) -> Any:
    """A buffer that keeps the backup's pages mapped, or None if there can be no view."""
    view, lease = c_void_p(), c_void_p()
    status = _core().tmsi_backup_view(address, nbytes, byref(view), byref(lease))
    if status != _NO_BACKUP:
        _check(status)
    if not view.value:
        return None
    buffer = (ctypes.c_char * nbytes).from_address(view.value)
    weakref.finalize(buffer, _core().tmsi_backup_end_lease, lease).atexit = False
    return buffer


def warm(device: int) -> None:
    _check(_core().tmsi_warm(device))


def torch_callbacks(zone: int) -> tuple[int, int]:
    return _core().tmsi_torch_alloc_callback(zone), _core().tmsi_torch_free_callback(zone)


def hook_cpu_allocator() -> None:
    _check(_core().tmsi_hook_cpu_allocator())


def route_cpu(zone: int) -> int:
    return int(_core().tmsi_route_cpu(zone))


class Archive:
    """An unnamed file that is written once, and read by this process or its forks."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._handle = c_void_p()
        _check(_core().tmsi_archive_open(os.fsencode(folder), byref(self._handle)))
        self.close = weakref.finalize(self, _core().tmsi_archive_close, self._handle)

    def _open_handle(self) -> c_void_p:
        if not self.close.alive:
            raise ValueError("the archive is closed")
        return self._handle

    def write(self, pieces: Sequence[tuple[int, int]], meter: Meter | None) -> None:
        _check(_core().tmsi_archive_write(self._open_handle(), *_array(_Range, pieces), meter))

    def read(self, addresses: Sequence[int], device: int, meter: Meter | None) -> None:
        homes = _array(c_uint64, addresses)
        _check(_core().tmsi_archive_read(self._open_handle(), *homes, device, meter))


def probe() -> Probe:
    core = _core()
    version, count, major, minor, has_vmm = (c_int32() for _ in range(5))
    driver_error = _last_error() if core.tmsi_probe_driver(byref(version), byref(count)) else None
    devices = []
    for device in range(count.value):
        name = ctypes.create_string_buffer(256)
        _check(core.tmsi_probe_device(device, name, len(name), byref(has_vmm)))
        devices.append((name.value.decode(errors="replace"), bool(has_vmm)))
    nvrtc_error = _last_error() if core.tmsi_probe_nvrtc(byref(major), byref(minor)) else None
    nvrtc = None if nvrtc_error else f"{major.value}.{minor.value}"
    available = c_uint64()
    _check(core.tmsi_probe_host(byref(available)))
    return Probe(version.value or None, driver_error, devices, nvrtc, nvrtc_error, available.value)


def probe_folder(folder: str | os.PathLike[str]) -> FolderProbe:
    direct, in_memory, free = c_int32(), c_int32(), c_uint64()
    _check(_core().tmsi_probe_folder(os.fsencode(folder), *map(byref, (direct, in_memory, free))))
    return FolderProbe(bool(direct), bool(in_memory), free.value)


@functools.cache
def process_function(name: str) -> Any:
    """A function of ints that the program or a preloaded library exports, or None."""
    return getattr(ctypes.CDLL(None), name, None)


def trim_heap() -> None:
    """Have libc give freed memory back to the system."""
    if trim := process_function("malloc_trim"):
        trim(c_size_t(0))


def immortalize(thing: object) -> None:
    """Keep an object from ever being destroyed, even when the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
