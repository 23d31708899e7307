"""The folder in which this user's processes keep their entries.

An entry is the file ID.json, which is replaced as a whole, and its bell, the named pipe ID.bell.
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

from tms_integrations._neighbours.entries import Entry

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


def read_entries() -> list[Entry]:
    """The entries of living processes. Those of dead ones are removed."""
    entries = []
    for file in check_folder().glob("*.json"):
        # An entry may go away meanwhile, or come from a release that this one cannot read.
        with contextlib.suppress(FileNotFoundError, ValueError):
            if _write_to_bell(file.stem, b""):
                entries.append(Entry.from_json(file.read_text()))
            else:
                _remove(file.stem)
    return entries


def ring(entry_id: str) -> None:
    _write_to_bell(entry_id, b"!")


def _write_to_bell(entry_id: str, data: bytes) -> bool:
    """Returns whether its owner lives."""
    try:
        bell = os.open(_path() / f"{entry_id}.bell", os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.ENXIO, errno.ENOENT):
            return False
        raise
    with contextlib.suppress(BlockingIOError, BrokenPipeError):  # It is full, or has just died.
        os.write(bell, data)
    os.close(bell)
    return True


def _remove(entry_id: str) -> None:
    for suffix in ("json", "new", "bell"):
        (_path() / f"{entry_id}.{suffix}").unlink(missing_ok=True)


class Listing:
    """The files of one entry, as their owner sees them."""

    def __init__(self) -> None:
        self._bell: int | None = None
        self._written: Entry | None = None

    def write(self, entry: Entry) -> None:
        """Also makes the files anew if they have been removed, as systemd does at a logout."""
        if self._bell is not None and not os.fstat(self._bell).st_nlink:
            self.forget()
        if entry == self._written:
            return
        base = check_folder() / entry.id
        if self._bell is None:
            os.mkfifo(base.with_suffix(".bell"), 0o600)
            self._bell = os.open(base.with_suffix(".bell"), os.O_RDWR | os.O_NONBLOCK)
            _open_listings.add(self)
        base.with_suffix(".new").write_text(entry.to_json())
        base.with_suffix(".new").replace(base.with_suffix(".json"))
        self._written = entry

    def has_rung(self) -> bool:
        """Whether the bell has rung since the last call."""
        try:
            return self._bell is not None and bool(os.read(self._bell, _PIPE_BYTES))
        except BlockingIOError:
            return False

    def remove(self) -> None:
        if self._written is not None:
            with contextlib.suppress(OSError):  # Without its reader, the entry counts as dead.
                _remove(self._written.id)
        self.forget()

    def forget(self) -> None:
        if self._bell is not None:
            os.close(self._bell)
        self._bell = self._written = None
        _open_listings.discard(self)


@atexit.register
def _remove_all() -> None:
    for listing in list(_open_listings):
        listing.remove()


def _forget_all() -> None:
    """A forked child that kept the bells open would keep its parent's entries alive."""
    for listing in list(_open_listings):
        listing.forget()


os.register_at_fork(after_in_child=_forget_all)
