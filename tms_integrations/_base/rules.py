"""The set-ups in which memory cannot be paused.

`doctor` applies these rules to the environment, and the run-time checks apply them to the running
process. Each rule returns the problem, or None if there is none.
"""

import os
from typing import NamedTuple

ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_EITHER_VARIABLE = " and ".join(ALLOCATOR_VARIABLES)


class Problem(NamedTuple):
    cause: str
    remedy: str


def torch_build(hip_version: str | None) -> Problem | None:
    if hip_version is None:
        return None
    return Problem(
        "only NVIDIA GPUs can be paused, and this torch is built for ROCm",
        "Use the engine's own memory saver on this machine.",
    )


def allocator_backend(backend: str) -> Problem | None:
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        return Problem(
            "PYTORCH_NO_CUDA_MEMORY_CACHING=1 bypasses the memory pools that regions are made of",
            "Unset PYTORCH_NO_CUDA_MEMORY_CACHING.",
        )
    if backend == "native":
        return None
    return Problem(
        f"memory of torch's allocator backend {backend!r} cannot be paused",
        f"Remove backend:{backend} from {_EITHER_VARIABLE}.",
    )


def whole_process_allocator(expandable_segments: bool) -> Problem | None:
    if not expandable_segments:
        return None
    return Problem(
        "expandable segments bypass cudaMalloc, so whole-process mode cannot pause them",
        f"Remove expandable_segments:True from {_EITHER_VARIABLE}, and do not turn it on at run "
        "time; or allocate in regions, which support it.",
    )


def whole_process_hook(preloaded: bool) -> Problem | None:
    if preloaded:
        return None
    return Problem(
        "TMS_INIT_ENABLE asks for whole-process mode, but the hook is not preloaded",
        "Start the program with `tms-integrations run`, or unset the variable.",
    )


def upstream_hook(preloaded: bool) -> Problem | None:
    if not preloaded:
        return None
    return Problem(
        "torch_memory_saver's own hook is preloaded, and two savers cannot share a process",
        "Remove it from LD_PRELOAD; `tms-integrations run` provides one in its place.",
    )
