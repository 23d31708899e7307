"""Upstream's handle on its C library, through which frameworks call that library's functions."""

from tms_integrations.compat import _c_functions


class BinaryWrapper:
    def __init__(self) -> None:
        self.cdll = _c_functions
