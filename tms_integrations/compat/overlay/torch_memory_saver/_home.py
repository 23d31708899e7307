"""Imports the copy of tms_integrations that this overlay is part of.

A launcher hands the overlay's hook to workers that may run in other virtual environments. The hook
loads the core beside it, so Python has to use that same copy: another copy's core would know none
of the hook's memory, and a pause would free nothing.
"""

import importlib.util
import sys
from pathlib import Path

_NAME = "tms_integrations"
_INIT = Path(__file__).resolve().parents[3] / "__init__.py"


def _import_our_copy() -> None:
    if _NAME in sys.modules:
        origin = sys.modules[_NAME].__file__
        if origin is None or Path(origin).resolve() != _INIT:
            raise ImportError(
                f"The torch_memory_saver overlay on the path belongs to {_INIT.parent}, but this "
                f"process has imported {origin}. Take the variables from that installation's "
                "`tms-integrations env`."
            )
        return
    found = importlib.util.find_spec(_NAME)
    if found is not None and found.origin is not None and Path(found.origin).resolve() == _INIT:
        return
    spec = importlib.util.spec_from_file_location(_NAME, _INIT)
    if spec is None or spec.loader is None or not _INIT.is_file():
        raise ImportError(f"The torch_memory_saver overlay has been moved away from {_NAME}.")
    module = sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[_NAME]
        raise


_import_our_copy()
