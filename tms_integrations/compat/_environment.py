"""Where the overlay is, and the variables that put a new process on it. Imports no torch."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from tms_integrations import _preload, settings

OVERLAY = Path(__file__).resolve().with_name("overlay")
HOOK_STEM = "torch_memory_saver_hook_mode_preload"
# 0.0.6 to 0.0.8 call their hook torch_memory_saver_cpp.
_UPSTREAM_HOOK_NAMES = (HOOK_STEM, "torch_memory_saver_cpp")


def hook() -> Path:
    """Our hook under upstream's name. One build serves CUDA 12 and 13."""
    path = OVERLAY / f"{HOOK_STEM}.abi3.so"
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Install tms-integrations again.")
    return path


def with_our_hook(ld_preload: str | None) -> str:
    """``LD_PRELOAD`` with our hook in it once, in place of any of upstream's."""
    others = [entry for entry in _entries(ld_preload) if not _has_upstreams_name(entry)]
    return _preload.with_hook(":".join(others) or None, hook())


def variables(environ: Mapping[str, str], *, preload: bool = False) -> dict[str, str]:
    """What to change in ``environ``.

    The hook is added only where the program would have had upstream's: it is in ``LD_PRELOAD``
    already, or this process is set to whole-process mode. Launchers add it for their own workers.
    """
    if os.pathsep in str(OVERLAY):
        raise ValueError(
            f"PYTHONPATH cannot hold {OVERLAY}, because of the {os.pathsep!r} in it. "
            "Install tms-integrations in another folder."
        )
    inherited = environ["PYTHONPATH"].split(os.pathsep) if environ.get("PYTHONPATH") else []
    path = [str(OVERLAY), *(entry for entry in inherited if entry != str(OVERLAY))]
    changes = {"PYTHONPATH": os.pathsep.join(path)}
    ld_preload = environ.get("LD_PRELOAD")
    if preload or settings.INIT_ENABLE.get() or any(map(_has_upstreams_name, _entries(ld_preload))):
        changes["LD_PRELOAD"] = with_our_hook(ld_preload)
    return changes


def _entries(ld_preload: str | None) -> list[str]:
    return [entry for entry in re.split("[: ]", ld_preload or "") if entry]


def _has_upstreams_name(entry: str) -> bool:
    return os.path.basename(entry).startswith(_UPSTREAM_HOOK_NAMES)
