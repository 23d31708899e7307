"""The base of the package's errors, for code that must not import torch."""


class MemorySaverError(RuntimeError):
    """The base of all errors of this package, bad arguments aside."""

    __module__ = "tms_integrations.errors"
