"""The errors that this package raises. A call that raises one has changed nothing."""

import torch

from tms_integrations._base.errors import MemorySaverError

__all__ = ["BackupError", "MemorySaverError", "OutOfMemoryError", "PausedMemoryError"]


class OutOfMemoryError(MemorySaverError, torch.OutOfMemoryError):
    """The device has no room for what is to be resumed."""


class PausedMemoryError(MemorySaverError):
    """Memory was about to be used while it is paused."""


class BackupError(MemorySaverError):
    """A backup could not be made or read."""
