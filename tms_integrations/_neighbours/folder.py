"""The folder in which this user's processes keep their notices.

A notice is the file ID.json, which is replaced as a whole, and its bell, the named pipe ID.bell.
The owner keeps the bell open, and the kernel refuses to open a pipe for writing once it has no
reader. So a killed process leaves no claim, and no process id has to mean anything to the others.
A byte in the bell tells the owner to read the folder, which saves it from doing so all the time.
"""

import atexit
import contextlib
import errno
import os
import stat
from pathlib import Path

from tms_integrations._neighbours.notices import Notice

PARENT = Path("/dev/shm")
_PIPE_BYTES = 1 << 16
_open_listings: set["Listing"] = set()


def _path() -> Path:
    return PARENT / f"tms-integrations-{os.geteuid()}"


def check_folder() -> Path:
    """Make the folder if need be. Raises OSError unless it is this user's alone."""
    folder = _path()
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PermissionError(
            f"{folder} has to be a folder that only user {os.geteuid()} can use. Remove it, and "
            "it will be made anew"
        )
    return folder


def read_notices() -> list[Notice]:
    """The notices of living processes. Those of dead ones are removed."""
    notices = []
    # The bells are listed, because a file that is being replaced may be listed twice, or never.
    for bell in list(check_folder().glob("*.bell")):
        # A notice may come or go meanwhile, or be of a release that this one cannot read.
        with contextlib.suppress(FileNotFoundError, ValueError):
            if _write_to_bell(bell, b""):
                notices.append(Notice.from_json(bell.with_suffix(".json").read_text()))
            else:
                _remove(bell)
    return notices


def ring(notice_id: str) -> None:
    _write_to_bell(_path() / f"{notice_id}.bell", b"!")


def _write_to_bell(bell: Path, data: bytes) -> bool:
    """Returns whether its owner lives."""
    try:
        pipe = os.open(bell, os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.ENXIO, errno.ENOENT):
            return False
        raise
    with contextlib.suppress(BlockingIOError, BrokenPipeError):  # It is full, or has just died.
        os.write(pipe, data)
    os.close(pipe)
    return True


def _remove(bell: Path) -> None:
    for suffix in (".json", ".new", ".bell"):
        bell.with_suffix(suffix).unlink(missing_ok=True)


class Listing:
    """The files of one notice, as their owner sees them."""

    def __init__(self) -> None:
        self._bell = Path()
        self._pipe: int | None = None
        self._written: Notice | None = None

    def write(self, notice: Notice) -> None:
        """Also makes the files anew if they have been removed, as systemd does at a logout."""
        if self._pipe is None or not self._bell.exists():
            self._hang_bell(notice.id)
        if notice != self._written:
            draft = self._bell.with_suffix(".new")
            draft.write_text(notice.to_json())
            draft.replace(self._bell.with_suffix(".json"))
            self._written = notice

    def has_rung(self) -> bool:
        """Whether the bell has rung since the last call."""
        try:
            return self._pipe is not None and bool(os.read(self._pipe, _PIPE_BYTES))
        except BlockingIOError:
            return False

    def remove(self) -> None:
        if self._pipe is not None:
            with contextlib.suppress(OSError):  # Without its reader, the notice counts as dead.
                _remove(self._bell)
        self.forget()

    def forget(self) -> None:
        if self._pipe is not None:
            os.close(self._pipe)
        self._pipe = self._written = None
        _open_listings.discard(self)

    def _hang_bell(self, notice_id: str) -> None:
        self.forget()
        read_notices()  # Or what killed trainers leave would pile up where no engine idles.
        self._bell = _path() / f"{notice_id}.bell"
        draft = self._bell.with_suffix(".new")  # Under its real name, it would count as dead.
        draft.unlink(missing_ok=True)
        os.mkfifo(draft, 0o600)
        self._pipe = os.open(draft, os.O_RDWR | os.O_NONBLOCK)
        _open_listings.add(self)
        draft.replace(self._bell)


@atexit.register
def _remove_all() -> None:
    for listing in list(_open_listings):
        listing.remove()


def _forget_all() -> None:
    """A forked child that kept the bells open would keep its parent's notices alive."""
    for listing in list(_open_listings):
        listing.forget()


os.register_at_fork(after_in_child=_forget_all)
