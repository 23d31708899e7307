"""tmsi.h and tmsi_shim.h in ctypes' terms. A test compares them."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_uint64, c_void_p
from typing import Any

CPU = -1  # in place of a CUDA device's number
NO_ZONE = -1  # ordinary memory, which belongs to no tag
MAX_TAGS = 1024
MAX_EXPORTS = 64
CHUNK_BYTES, STAGING_BYTES = 2 << 20, 256 << 20
BACKUP_KINDS = ("none", "host", "disk", "graph")
INVALID, OUT_OF_MEMORY, BACKUP_FAILED, NOT_OURS, NO_BACKUP = 1, 2, 3, 6, 7  # statuses
SHIM_POOLS_OUTDATED, SHIM_STATE_BEGINS, SHIM_STATE_ENDS = 0, 1, 2  # events
SHIM_OUT_OF_MEMORY, SHIM_GIVING_UP = 3, 4


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Request(ctypes.Structure):
    _fields_ = _fields(c_int32, "tag kind")


class Range(ctypes.Structure):
    _fields_ = _fields(c_uint64, "address size")


class Options(ctypes.Structure):
    _fields_ = (
        ("folder", c_char_p),
        ("host_limit", c_uint64),
        *_fields(c_int32, "skip_unchanged pack pin retain poison background"),
    )


class Segment(ctypes.Structure):
    _fields_ = (*_fields(c_uint64, "address size"), *_fields(c_int32, "tag device paused"))


class Meter(ctypes.Structure):
    """The core writes it during a transfer, for another thread to read."""

    _fields_ = _fields(c_uint64, "done total")


class TagBytes(ctypes.Structure):
    _fields_ = (
        *_fields(c_uint64, "size_bytes device_bytes host_bytes disk_bytes last_move_bytes"),
        ("cpu_bytes", c_uint64),
        *_fields(c_int32, "paused undefined"),
    )


_OUT = c_void_p  # any pointer that is passed by reference
_REQUESTS, _OPTIONS, _METER = POINTER(Request), POINTER(Options), POINTER(Meter)
SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "last_error": (c_char_p,),
    "next_note": (c_char_p, _OUT),
    "require_owner": (c_int32,),
    "tag": (c_int32, c_char_p, _OUT),
    "tag_name": (c_char_p, c_int32),
    "tag_stats": (c_int32, c_int32, POINTER(TagBytes)),
    "paused_flags": (c_void_p,),
    "keep_graphs": (c_int32, c_int32),
    "shrink": (c_int32, c_uint64, POINTER(Range), c_size_t),
    "compact": (c_int32, c_int32, c_uint64),
    "set_margin": (None, c_uint64),
    "segments": (c_int32, POINTER(Segment), c_size_t, _OUT),
    "segment_at": (c_int32, c_uint64, POINTER(Segment)),
    "owns": (c_int32, c_uint64),
    "pause": (c_int32, _REQUESTS, c_size_t, POINTER(Range), c_size_t, _OPTIONS, _METER),
    "resume": (c_int32, POINTER(c_int32), c_size_t, _OPTIONS, _METER),
    "prepare": (c_int32, _REQUESTS, c_size_t, POINTER(Range), c_size_t, _OPTIONS),
    "backup_read": (c_int32, c_uint64, c_size_t, c_void_p),
    "backup_view": (c_int32, c_uint64, c_size_t, _OUT, _OUT),
    "backup_end_lease": (None, c_void_p),
    "backup_upload": (c_int32, c_int32, c_void_p, c_size_t, c_uint64, c_uint64),
    "set_exports": (None, c_int32),
    "hold": (c_int32, POINTER(Range), c_size_t, POINTER(Range)),
    "let_go": (c_int32, POINTER(Range), c_size_t),
    "export": (c_int32, POINTER(Range), c_size_t, POINTER(c_int32), POINTER(c_uint64), _OUT),
    "import": (c_int32, c_int32, POINTER(c_int32), POINTER(c_uint64), c_size_t, c_int32, _OUT),
    "unimport": (c_int32, c_uint64),
    "is_imported": (c_int32, c_uint64),
    "set_nvrtc": (c_int32, c_char_p),
    "warm": (c_int32, c_int32),
    "torch_alloc_callback": (c_void_p, c_int32),
    "torch_free_callback": (c_void_p, c_int32),
    "hook_cpu_allocator": (c_int32,),
    "redirect": (c_int32, c_char_p, c_void_p),
    "route_cpu": (c_int32, c_int32),
    "archive_open": (c_int32, c_char_p, _OUT),
    "archive_write": (c_int32, c_void_p, POINTER(Range), c_size_t, _METER),
    "archive_read": (c_int32, c_void_p, POINTER(c_uint64), c_size_t, c_int32, _METER),
    "archive_close": (None, c_void_p),
    "probe_driver": (c_int32, _OUT, _OUT),
    "probe_device": (c_int32, c_int32, c_char_p, c_size_t, _OUT),
    "probe_nvrtc": (c_int32, _OUT, _OUT),
    "probe_host_limit": (c_int32, c_size_t, c_char_p, c_size_t, _OUT),
    "probe_bookings": (c_int32, _OUT),
    "probe_folder": (c_int32, c_char_p, _OUT, _OUT, _OUT),
}

Listener = ctypes.CFUNCTYPE(None, c_int32, c_uint64, c_void_p)
SHIM_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "shim_install": (c_int32, c_void_p),
    "shim_listen": (None, c_void_p, c_int32),
    "shim_calls": (c_uint64,),
    "shim_retry": (c_int32, c_void_p),
    "shim_hold": (c_int32,),
    "shim_up_to_date": (None, c_int32),
}
