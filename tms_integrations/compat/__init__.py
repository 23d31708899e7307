"""Runs programs written for ``torch_memory_saver`` on this package, without editing them.

The real package stays installed. The folder ``overlay`` holds a package of the same name, and the
preload hook under upstream's file names; putting that folder first on the path is all it takes.
"""

import os
import sys
from pathlib import Path

from tms_integrations.compat._environment import OVERLAY, variables

__all__ = ["install"]


def install() -> None:
    """Make ``import torch_memory_saver`` give the overlay, here and in child processes.

    Call it before anything imports that package. A second call does nothing. It cannot preload
    the hook into a running process: whole-process mode needs ``tms-integrations run``.

    Raises:
        MemorySaverError: The real ``torch_memory_saver`` has already been imported.
        ValueError: The package's path cannot be written into PYTHONPATH or LD_PRELOAD.
    """
    imported = sys.modules.get("torch_memory_saver")
    if imported is not None:
        origin = getattr(imported, "__file__", None)
        if origin is None or OVERLAY not in Path(origin).resolve().parents:
            from tms_integrations.errors import MemorySaverError  # which imports torch

            raise MemorySaverError(
                f"torch_memory_saver is already imported, from {origin}, and its users would keep "
                "it. Call tms_integrations.compat.install() before anything imports it, or start "
                "the program with `tms-integrations run -- COMMAND`."
            )
    os.environ.update(variables(os.environ))
    sys.path[:] = [str(OVERLAY), *(entry for entry in sys.path if entry != str(OVERLAY))]
