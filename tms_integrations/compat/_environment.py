"""Where the overlay is, and the variables that put a new process on it. Imports no torch."""

import os
from collections.abc import Mapping
from pathlib import Path

from tms_integrations import settings
from tms_integrations._native.preload import entries, has_upstream_name, with_hook

OVERLAY = Path(__file__).resolve().with_name("overlay")
HOOK_STEM = "torch_memory_saver_hook_mode_preload"


def hook() -> Path:
    """Our hook under upstream's name. One build serves CUDA 12 and 13."""
    path = OVERLAY / f"{HOOK_STEM}.abi3.so"
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Install tms-integrations again.")
    return path


def with_our_hook(ld_preload: str | None) -> str:
    """``LD_PRELOAD`` with our hook in it once, in place of any of upstream's."""
    others = [entry for entry in entries(ld_preload) if not has_upstream_name(entry)]
    return with_hook(":".join(others) or None, hook())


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
    if preload or settings.INIT_ENABLE.get() or any(map(has_upstream_name, entries(ld_preload))):
        changes["LD_PRELOAD"] = with_our_hook(ld_preload)
    return changes
