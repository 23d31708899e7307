"""The errors that this package raises. A call that raises one has changed nothing."""

import torch

__all__ = ["BackupError", "MemorySaverError", "OutOfMemoryError", "PausedMemoryError"]


class MemorySaverError(RuntimeError):
    """The base of all errors of this package, bad arguments aside."""


class OutOfMemoryError(MemorySaverError, torch.OutOfMemoryError):
    """The device has no room for what is to be resumed."""


class PausedMemoryError(MemorySaverError):
    """Memory was about to be used while it is paused."""


class BackupError(MemorySaverError):
    """A backup could not be made or read."""
