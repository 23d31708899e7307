"""Refuses bad arguments, and set-ups in which memory could not be paused."""

import functools
import math
import unicodedata
from typing import Any

import torch

from tms_integrations import _native, _preload, settings
from tms_integrations.errors import MemorySaverError


def tag(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a tag is a str, not {type(name).__name__}")
    limit = _native.MAX_TAG_BYTES
    if not 0 < len(name[: limit + 1].encode(errors="replace")) <= limit:
        raise ValueError(f"a tag has 1 to {limit} bytes of UTF-8, unlike {name[:40]!r}")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise ValueError(f"a tag holds no control characters, unlike {name!r}")
    return str.__str__(name)  # a member of a str enum stands for its value


def switch(name: str, value: object) -> bool:
    """A bool, or what a config file or a command line makes of one."""
    if isinstance(value, str):
        try:
            return settings.parse_switch(value)
        except ValueError as error:
            raise ValueError(f"{name}={value[:100]!r} is not valid: {error}") from None
    if value not in (True, False, None):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: object, allowed: tuple[str, ...]) -> str:
    word = value.strip().lower() if isinstance(value, str) else None
    if word is None or word not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return word


def backup(value: object) -> str | None:
    return None if value is None else choice("backup", value, ("host", "disk", "none"))


def keep(enable_cpu_backup: object, enable_disk_backup: object) -> str:
    host = switch("enable_cpu_backup", enable_cpu_backup)
    disk = switch("enable_disk_backup", enable_disk_backup)
    if host and disk:
        raise ValueError(
            "choose enable_cpu_backup or enable_disk_backup, not both. To use the host first and "
            "then the disk, choose the first and set TMS_HOST_LIMIT"
        )
    return "host" if host else "disk" if disk else "none"


def timeout(seconds: object) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"timeout is a number of seconds, not {type(seconds).__name__}")
    if math.isnan(seconds) or seconds < 0:
        raise ValueError(f"timeout must be 0 or more seconds, not {seconds}")
    return float(seconds)


def size(name: str, value: object) -> int:
    if isinstance(value, str):
        try:
            value = settings.parse_size(value)
        except ValueError as error:
            raise ValueError(f"{name}={value!r} is not valid: {error}") from None
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} is a number of bytes, not {type(value).__name__}")
    if not 0 <= value < 2**63:
        raise ValueError(f"{name} must be 0 or more bytes, and below 2**63, not {value}")
    return int(value)


def device(wanted: Any) -> int:
    """The core's number for a device."""
    if wanted is None:
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        found = torch.device("cuda", wanted) if isinstance(wanted, int) else torch.device(wanted)
    except RuntimeError as error:
        raise ValueError(f"device={wanted!r} is not valid: {error}") from None
    if found.type == "cpu":
        return _native.CPU
    if found.type != "cuda":
        raise ValueError(f"regions are on 'cuda' or 'cpu', not on {found.type!r}")
    if (found.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no {found}: torch sees {torch.cuda.device_count()} GPUs")
    cuda_is_usable()
    return torch.cuda.current_device() if found.index is None else found.index


@functools.cache
def cuda_is_usable() -> None:
    if torch.version.hip is not None:
        raise MemorySaverError("only NVIDIA GPUs can be paused, and this torch is built for ROCm")
    backend = torch.cuda.get_allocator_backend()
    if backend != "native":
        raise MemorySaverError(
            f"memory of torch's allocator backend {backend!r} cannot be paused. Remove "
            f"backend:{backend} from PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF"
        )


def hooks() -> None:
    if _preload.upstream_loaded():
        raise MemorySaverError(
            "torch_memory_saver's own hook is preloaded, and two savers cannot share a process. "
            "Remove it from LD_PRELOAD; `tms-integrations run` provides one in its place"
        )


def whole_process() -> None:
    """Whatever reaches the driver without cudaMalloc would stay on the GPU unnoticed."""
    if not settings.INIT_ENABLE.get():
        return
    if not _preload.loaded():
        raise MemorySaverError(
            "TMS_INIT_ENABLE asks for whole-process mode, but the hook is not preloaded. Start "
            "the program with `tms-integrations run`, or unset the variable"
        )
    _preload.current()  # reports a misspelt variable, which the hook reads as off
    if not torch.cuda.is_initialized():
        return
    cuda_is_usable()
    snapshot = torch.cuda.memory._snapshot()
    if snapshot["allocator_settings"]["expandable_segments"] or any(
        segment["is_expandable"] for segment in snapshot["segments"]
    ):
        raise MemorySaverError(
            "expandable segments bypass cudaMalloc, so whole-process mode cannot pause them. "
            "Remove expandable_segments:True from PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF, "
            "and do not turn it on at run time; or allocate in regions, which support it"
        )


def not_capturing(action: str) -> None:
    if capturing():
        raise MemorySaverError(f"cannot {action} during graph capture. Do it before or after")


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
