"""The folder of one push by disk, and clearing away those that dead trainers left behind."""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import socket
import time
import uuid
from pathlib import Path

_NAME = re.compile(r"tms-weights-(?P<host>[0-9a-f]{8})-[0-9a-f]{32}")
# A lock on a folder may not be seen from another host, so there only age shows that a push is dead.
_FOREIGN_SECONDS = 24 * 3600


class PushFolder:
    """A push holds a lock on its folder, which the kernel lifts however the process ends."""

    def __init__(self, parent: Path) -> None:
        self._parent = parent
        self._host = hashlib.sha256(os.fsencode(socket.gethostname())).hexdigest()[:8]
        self._held = contextlib.ExitStack()

    def create(self) -> None:
        self._clear_dead_folders()
        # The name is new each time, so that no file system's cache can serve an earlier push.
        self.path = self._parent / f"tms-weights-{self._host}-{uuid.uuid4().hex}"
        # Until it is locked, the folder has a name that no other push would clear away.
        unlocked = self.path.with_suffix(".new")
        unlocked.mkdir()
        descriptor = os.open(unlocked, os.O_RDONLY)
        self._held.callback(os.close, descriptor)
        self._held.callback(shutil.rmtree, self.path, ignore_errors=True)
        # Where the file system has no locks, no other push gets one either, and none clears this.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        unlocked.rename(self.path)

    def remove(self) -> None:
        self._held.close()

    def _clear_dead_folders(self) -> None:
        for path in self._parent.iterdir():
            match = _NAME.fullmatch(path.name)
            # It may be locked, gone by now, or another user's.
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                if match and (match["host"] == self._host or _is_old(path)):
                    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                    stack.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path)


def _is_old(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > _FOREIGN_SECONDS
