"""The table of options and their environment variables.

The variables are public and docs/settings.md describes them. The names in this module are not.
"""

import difflib
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from tms_integrations._base.log import logger
from tms_integrations._base.units import parse_seconds, parse_size, parse_switch

__all__: list[str] = []

T = TypeVar("T")


def _parse_store(text: str) -> Literal["host", "disk"]:
    word = text.strip().lower()
    if word not in ("host", "cpu", "disk"):
        raise ValueError("expected host or disk")
    return "disk" if word == "disk" else "host"


def _parse_host_limit(text: str) -> int | None:
    if text.strip().lower() in ("none", "unlimited", "inf", "off"):
        return None
    return parse_size(text)


def _parse_idle_time(text: str) -> float | None:
    word = text.strip().lower()
    if word in ("off", "false", "no", "none"):
        return None
    if word in ("0", "1", "never"):
        raise ValueError(
            "it has more than one meaning. Write off, or a time with its unit such as 1s, or "
            "forever for only when a neighbour needs the room"
        )
    return parse_seconds(word)


def _parse_folder(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text.strip())))


OPTIONS: list["Option[Any]"] = []


class Option(Generic[T]):
    """One setting: what the program chose, or else its variable, or else its default."""

    def __init__(self, variable: str, parse: Callable[[str], T], default: T, help: str) -> None:
        self.variable = variable
        self.default = default
        self.help = help
        self._parse = parse
        self._chosen: T | None = None
        OPTIONS.append(self)

    def get(self, default: T | None = None) -> T:
        """The value now. `default` takes the place of the option's own default for this call."""
        if self._chosen is not None:
            return self._chosen
        text = os.environ.get(self.variable, "")
        if not text.strip():
            return self.default if default is None else default
        try:
            return self._parse(text)
        except ValueError as error:
            raise ValueError(f"{self.variable}={text[:100]!r} is not valid: {error}") from None

    def override(self, value: T | None) -> None:
        self._chosen = value


def _switch(variable: str, default: bool, help: str) -> Option[bool]:
    return Option(variable, parse_switch, default, help)


RETAIN = _switch("TMS_RETAIN_CPU_BACKUP", True, "keep backups after a resume")
SKIP_UNCHANGED = _switch("TMS_SKIP_UNCHANGED", True, "copy only chunks that have changed")
PACK = _switch("TMS_PACK", True, "pack bf16 and fp32, and store no zero chunks")
PIN = _switch("TMS_PIN", True, "pin host backups")
HOST_LIMIT: Option[int | None] = Option(
    "TMS_HOST_LIMIT", _parse_host_limit, None, "host memory for backups; the rest spills to disk"
)
DISK_DIR: Option[Path | None] = Option(
    "TMS_DISK_BACKUP_DIR", _parse_folder, None, "the folder for disk backups"
)
PROGRESS = _switch("TMS_PROGRESS", True, "show a bar on a terminal for transfers over a second")
GUARD = _switch("TMS_GUARD", False, "raise on any operation on a paused tensor")
POISON = _switch("TMS_POISON", False, "fill contents that were not kept with NaN at resume")
SHARING = _switch("TMS_SHARING", True, "make GPU memory that other processes can map")

PLUGIN = _switch("TMS_PLUGIN", True, "let the engine plugins take effect")
BACKUP: Option[Literal["host", "disk"]] = Option(
    "TMS_BACKUP", _parse_store, "host", "where the engine plugins and offload() keep contents"
)
PREPARE: Option[bool | None] = Option(
    "TMS_PREPARE", parse_switch, None, "prepare the backup once an engine has loaded its weights"
)
RESUME_TIMEOUT = Option(
    "TMS_RESUME_TIMEOUT", parse_seconds, 60.0, "how long the engine plugins wait for memory"
)
IDLE_SLEEP: Option[float | None] = Option(
    "TMS_IDLE_SLEEP", _parse_idle_time, None, "idle time after which an engine releases its memory"
)
IDLE_RELEASE_CONTEXT: Option[float | None] = Option(
    "TMS_IDLE_RELEASE_CONTEXT", _parse_idle_time, None, "and after which it releases its context"
)
OFFLOAD = _switch("TMS_OFFLOAD", False, "let verl's FSDP2 engine offload through this package")

INIT_ENABLE = _switch("TMS_INIT_ENABLE", False, "with the hook: tag every cudaMalloc 'default'")
INIT_CPU_BACKUP = _switch("TMS_INIT_ENABLE_CPU_BACKUP", False, "keep that memory on the host")
INIT_DISK_BACKUP = _switch("TMS_INIT_ENABLE_DISK_BACKUP", False, "keep that memory on disk")
# The overlay reads the first, and ignores the second.
_UPSTREAM_VARIABLES = ("TMS_INIT_CPU_BACKUP_BACKEND", "TMS_DISK_BACKUP_CHUNK_MB")


def backup_folder() -> Path:
    """The folder for disk backups. /var/tmp comes before /tmp, which is often held in RAM."""
    chosen = DISK_DIR.get()
    if chosen is not None:
        return chosen
    usable = (path for path in (os.getenv("TMPDIR", ""), "/var/tmp") if os.access(path, os.W_OK))
    return Path(os.path.abspath(next(usable, "/tmp")))


def _is_set(option: Option[Any]) -> bool:
    return bool(os.environ.get(option.variable, "").strip())


def likely_mistakes() -> list[str]:
    """Settings that are valid, but hardly what was meant: a missing unit, a misspelt name."""
    found = []
    limit = os.environ.get(HOST_LIMIT.variable, "").strip()
    if re.fullmatch(r"[\d.]{1,6}", limit) and limit.strip("0."):
        found.append(
            f"{HOST_LIMIT.variable}={limit} has no unit, so it means {limit} bytes, and all "
            f"backups go to disk. Did you mean {limit}GiB?"
        )
    if _is_set(IDLE_RELEASE_CONTEXT) and not _is_set(IDLE_SLEEP):
        found.append(
            f"{IDLE_RELEASE_CONTEXT.variable} has no effect without {IDLE_SLEEP.variable}, since "
            "only an engine that has fallen asleep releases its context."
        )
    known = [*(option.variable for option in OPTIONS), *_UPSTREAM_VARIABLES]
    for name in sorted(os.environ.keys() - known):
        # Other programs use this prefix too, so only a name close to one of ours is reported.
        if name.upper().startswith("TMS_"):
            for nearest in difflib.get_close_matches(name.upper(), known, n=1, cutoff=0.8):
                found.append(
                    f"{name!r} is not a setting, and has no effect. Did you mean {nearest}?"
                )
    return found


@functools.cache
def warn_of_likely_mistakes() -> None:
    for mistake in likely_mistakes():
        logger.warning("%s", mistake)
