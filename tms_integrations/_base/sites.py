"""Where in the user's code something happened, for error messages."""

import sys
from types import FrameType

UNKNOWN = "an unknown place"
_LIBRARIES = frozenset({"tms_integrations", "torch", "contextlib", "weakref"})


def caller() -> str:
    """Return "file:line" of the nearest frame outside torch and this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if module.partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return UNKNOWN
