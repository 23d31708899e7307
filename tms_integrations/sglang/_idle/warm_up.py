"""Keeps a new server awake until it has sent itself its warm-up request.

SGLang ends the server if that request is refused, as it would be while a neighbour starts.
"""

import os
import time

_VARIABLE = "TMS_SGLANG_WARMS_UP"  # The launcher sets it for its schedulers.
_LONGEST_SECONDS = 60.0
_QUIET_SECONDS = 3.0  # A server sends the request within two seconds of opening its port.


def announce(is_coming: bool) -> None:
    os.environ[_VARIABLE] = "1" if is_coming else ""


class WarmUp:
    def __init__(self) -> None:
        self._limit = time.monotonic() + _LONGEST_SECONDS if os.environ.get(_VARIABLE) else 0.0
        self._until = self._limit

    def is_expected(self) -> bool:
        return time.monotonic() < self._until

    def saw_request(self) -> None:
        """It may be a client's, which has overtaken the server's own."""
        if self.is_expected():
            self._until = min(self._limit, time.monotonic() + _QUIET_SECONDS)

    def has_ended(self) -> None:
        self._until = 0.0
