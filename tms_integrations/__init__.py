"""Release and restore GPU memory at fixed addresses."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tms_integrations._deferred import deferred
    from tms_integrations._native.preload import configure_subprocess
    from tms_integrations._offload import offload
    from tms_integrations.adapter import TorchMemorySaverAdapter
    from tms_integrations.errors import (
        BackupError,
        MemorySaverError,
        OutOfMemoryError,
        PausedMemoryError,
    )
    from tms_integrations.saver import TorchMemorySaver, torch_memory_saver

__version__ = "0.1.0"

__all__ = [
    "BackupError",
    "MemorySaverError",
    "OutOfMemoryError",
    "PausedMemoryError",
    "TorchMemorySaver",
    "TorchMemorySaverAdapter",
    "configure_subprocess",
    "deferred",
    "offload",
    "torch_memory_saver",
]

# Names are imported at first use, so that launchers and plugin discovery do not pay for torch.
_HOMES = {
    "TorchMemorySaver": "saver",
    "TorchMemorySaverAdapter": "adapter",
    "configure_subprocess": "_native.preload",
    "deferred": "_deferred",
    "offload": "_offload",
    "torch_memory_saver": "saver",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'errors')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
