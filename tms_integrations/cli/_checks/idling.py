"""Checks of what engines need in order to sleep when idle, and to take turns."""

import os

from tms_integrations import settings
from tms_integrations._native import checkpoint, nvml
from tms_integrations._neighbours import Turns, check_folder, read_notices
from tms_integrations.cli._checks.verdict import Verdict, error, gib, ok, skipped, warning


def neighbours() -> Verdict:
    try:
        others = read_notices()
        Turns("doctor").close()  # This writes a notice, as an engine would.
    except OSError as fault:
        verdict = warning if settings.IDLE_SLEEP.get() is None else error
        return verdict(
            f"engines cannot idle, and `stats` cannot find them: {fault}",
            "Mount a tmpfs with some room at /dev/shm, and share it between containers.",
        )
    return ok(f"{os.fspath(check_folder())} has {len(others)} notices of this user's processes")


def free_memory() -> Verdict:
    if settings.IDLE_SLEEP.get() is None:
        return skipped(f"{settings.IDLE_SLEEP.variable} is not set")
    try:
        gpus = [nvml.gpu_memory(uuid) for uuid in nvml.gpu_uuids()]
    except OSError as fault:
        return error(
            f"engines cannot take turns: {fault}",
            "Install the whole NVIDIA driver. For a container, add 'utility' to "
            "NVIDIA_DRIVER_CAPABILITIES.",
        )
    return ok(
        "NVML shows " + ", ".join(f"{gib(gpu.free)} free on GPU {gpu.number}" for gpu in gpus)
    )


def context_release() -> Verdict:
    variable = settings.IDLE_RELEASE_CONTEXT.variable
    if settings.IDLE_RELEASE_CONTEXT.get() is None:
        return skipped(f"{variable} is not set")
    if obstacle := checkpoint.obstacle():
        return warning(
            f"sleeping engines will keep their CUDA contexts, because {obstacle}",
            f"Install an NVIDIA driver of release 570 or later, or unset {variable}.",
        )
    return ok("the driver has the checkpoint calls")
