"""Refuses devices, set-ups and moments in which memory could not be paused."""

from typing import Any

import torch

from tms_integrations import settings
from tms_integrations._base import rules
from tms_integrations._native import abi, preload
from tms_integrations._torch import allocator
from tms_integrations.errors import MemorySaverError


def _refuse(problem: rules.Problem | None) -> None:
    if problem:
        raise MemorySaverError(f"{problem.cause}. {problem.remedy.removesuffix('.')}")


def device_number(wanted: Any) -> int:
    """The core's number for a device. None means the current GPU, or else the CPU."""
    if wanted is None:
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        found = torch.device("cuda", wanted) if isinstance(wanted, int) else torch.device(wanted)
    except RuntimeError as error:
        raise ValueError(f"device={wanted!r} is not valid: {error}") from None
    if found.type == "cpu":
        return abi.CPU
    if found.type != "cuda":
        raise ValueError(f"regions are on 'cuda' or 'cpu', not on {found.type!r}")
    if (found.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no {found}: torch sees {torch.cuda.device_count()} GPUs")
    _require_usable_cuda()
    return torch.cuda.current_device() if found.index is None else found.index


def _require_usable_cuda() -> None:
    _refuse(rules.torch_build(torch.version.hip))
    _refuse(rules.allocator_backend(torch.cuda.get_allocator_backend()))


def require_no_upstream_hook() -> None:
    _refuse(rules.upstream_hook(preload.upstream_loaded()))


def require_sound_whole_process_mode() -> None:
    """In this mode, memory that does not come from cudaMalloc would stay on the GPU unnoticed."""
    if not settings.INIT_ENABLE.get():
        return
    _refuse(rules.whole_process_hook(preload.loaded()))
    preload.current()  # raises for a misspelt variable, which the hook would read as off
    if torch.cuda.is_initialized():
        _require_usable_cuda()
        _refuse(rules.whole_process_allocator(_has_expandable_segments()))


def _has_expandable_segments() -> bool:
    """Whether the option is on now, or memory that was allocated under it is still there."""
    return allocator.expandable_segments_are_on() or any(
        segment["is_expandable"] for segment in allocator.segments()
    )


def require_no_capture(action: str) -> None:
    if capturing():
        raise MemorySaverError(f"cannot {action} during graph capture. Do it before or after")


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
