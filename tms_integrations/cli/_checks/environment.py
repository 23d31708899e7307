"""Checks of environment variables and of the installed engines."""

import importlib
import os
from pathlib import Path

from tms_integrations import settings
from tms_integrations._base import rules
from tms_integrations._native import paths
from tms_integrations._native import preload as hook
from tms_integrations.cli._checks.verdict import Verdict, error, ok, skipped, warning


def allocator() -> Verdict:
    given = {name: os.environ[name] for name in rules.ALLOCATOR_VARIABLES if os.environ.get(name)}
    options = "".join(",".join(given.values()).split()).split(",")
    backend = "cudaMallocAsync" if "backend:cudaMallocAsync" in options else "native"
    problem = rules.allocator_backend(backend)
    if not problem and settings.INIT_ENABLE.get():
        problem = rules.whole_process_allocator("expandable_segments:True" in options)
    if problem:
        return error(*problem)
    return ok(", ".join(f"{name}={value}" for name, value in given.items()) or "torch's defaults")


def preload() -> Verdict:
    package = paths.HOOK.resolve().parents[1]
    for entry in filter(hook.has_upstream_name, hook.entries(os.environ.get("LD_PRELOAD"))):
        if problem := rules.upstream_hook(package not in Path(entry).resolve().parents):
            return error(f"{problem.cause}: {entry}", problem.remedy)
    if hook.loaded():
        return ok("our hook is preloaded")
    if settings.INIT_ENABLE.get() and (problem := rules.whole_process_hook(preloaded=False)):
        return warning(*problem)
    return ok("no hook is preloaded; regions and the engine plugins need none")


def variables() -> Verdict:
    faults = []
    for option in settings.OPTIONS:
        try:
            option.get()
        except ValueError as fault:
            faults.append(str(fault))
    if faults:
        return error("; ".join(faults), "Correct or unset each of these variables.")
    if mistakes := settings.likely_mistakes():
        return warning(" ".join(mistakes), "Correct or unset each of these variables.")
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
