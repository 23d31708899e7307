"""This process's own notice, which is only there for `tms-integrations stats` to show."""

import dataclasses
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from tms_integrations._base.log import logger
from tms_integrations._neighbours.folder import Listing
from tms_integrations._neighbours.notices import Notice


class Process:
    """Counts as a trainer, named after its script, unless an engine's plugin says otherwise."""

    def __init__(self) -> None:
        script = Path(sys.argv[0] if sys.argv else "").name
        self.notice = Notice("trainer", script or "python", "active")
        # The held and the released bytes of memory that is in no tag, but is released with them.
        self.outside_tags: Callable[[], tuple[int, int]] = lambda: (0, 0)
        self._listing = Listing()
        self._lock = threading.Lock()

    def serves_engine(self, name: str) -> None:
        with self._lock:
            self.notice = dataclasses.replace(self.notice, kind="engine", name=name)

    def publish(self, gpus: Iterable[str], held_bytes: int, released_bytes: int) -> None:
        """Takes the tags' totals. A failure is only logged, because no call needs the notice."""
        more_held, more_released = self.outside_tags()
        held, released = held_bytes + more_held, released_bytes + more_released
        state = "active" if not released else "paused in part" if held else "paused"
        with self._lock:
            idle_since = (self.notice.idle_since or time.monotonic()) if state == "paused" else None
            self.notice = dataclasses.replace(
                self.notice,
                state=state,
                gpus=sorted(gpus),
                idle_since=idle_since,
                held_bytes=held,
                released_bytes=released,
            )
            try:
                self._listing.write(self.notice)
            except OSError as error:
                logger.debug("`tms-integrations stats` will not show this process: %s", str(error))


this_process = functools.cache(Process)
os.register_at_fork(after_in_child=this_process.cache_clear)
