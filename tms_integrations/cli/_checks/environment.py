"""Checks of environment variables and of the installed engines."""

from __future__ import annotations

import importlib
import os
import re

from tms_integrations.cli._checks.finding import Verdict, error, ok, skipped, warning

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def allocator() -> Verdict:
    from tms_integrations import settings

    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        return error(
            "PYTORCH_NO_CUDA_MEMORY_CACHING=1 bypasses the memory pools that regions are made of",
            "Unset PYTORCH_NO_CUDA_MEMORY_CACHING.",
        )
    given = {name: os.environ[name] for name in _ALLOCATOR_VARIABLES if os.environ.get(name)}
    for name, value in given.items():
        options = "".join(value.split()).split(",")
        if "backend:cudaMallocAsync" in options:
            return error(
                f"{name} selects cudaMallocAsync, whose memory cannot be paused",
                f"Remove backend:cudaMallocAsync from {name}.",
            )
        if "expandable_segments:True" in options and settings.INIT_ENABLE.get():
            return error(
                f"{name} turns on expandable segments, which whole-process mode cannot pause",
                f"Remove expandable_segments:True from {name}, or use regions instead of "
                f"{settings.INIT_ENABLE.variable}.",
            )
    return ok(", ".join(f"{name}={value}" for name, value in given.items()) or "torch's defaults")


def preload() -> Verdict:
    from tms_integrations import _preload, settings

    entries = re.split(r"[:\s]+", os.environ.get("LD_PRELOAD", ""))
    package = os.path.dirname(os.path.dirname(os.path.realpath(_preload.hook_path())))
    for entry in entries:
        ours = os.path.realpath(entry).startswith(package + os.sep)
        if os.path.basename(entry).startswith("torch_memory_saver_hook") and not ours:
            return error(
                f"LD_PRELOAD holds torch_memory_saver's own hook, {entry}",
                "Remove it, and start the program with `tms-integrations run -- COMMAND`.",
            )
    if _preload.loaded():
        return ok("our hook is preloaded")
    if settings.INIT_ENABLE.get():
        return warning(
            f"{settings.INIT_ENABLE.variable} is on, but does nothing without the preloaded hook",
            "Put the hook in LD_PRELOAD: see `tms-integrations env --help`.",
        )
    return ok("no hook is preloaded; regions and the engine plugins need none")


def variables() -> Verdict:
    from tms_integrations import settings

    faults = []
    for option in settings.OPTIONS:
        try:
            option.get()
        except ValueError as fault:
            faults.append(str(fault))
    if faults:
        return error("; ".join(faults), "Correct or unset each of these variables.")
    names = [option.variable for option in settings.OPTIONS if os.environ.get(option.variable)]
    return ok(", ".join(f"{name}={os.environ[name]}" for name in names) or "all at their defaults")


def engine(name: str) -> Verdict:
    status = importlib.import_module(f"tms_integrations.{name}").status()
    if status.installed_version is None:
        return skipped("not installed")
    if status.takes_effect:
        return ok(f"{status.installed_version}: the plugin will take effect")
    return warning(
        f"{status.installed_version}: the plugin will not take effect: {status.reason}",
        status.remedy,
    )
