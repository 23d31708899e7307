"""Checks of the public calls' arguments. Each returns the value in its normal form, or raises."""

import math
import unicodedata
from collections.abc import Callable
from typing import Any

from tms_integrations._base.units import parse_size, parse_switch

MAX_TAG_BYTES = 255


def tag(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a tag is a str, not {type(name).__name__}")
    if not 0 < len(name[: MAX_TAG_BYTES + 1].encode(errors="replace")) <= MAX_TAG_BYTES:
        raise ValueError(f"a tag has 1 to {MAX_TAG_BYTES} bytes of UTF-8, unlike {name[:40]!r}")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise ValueError(f"a tag holds no control characters, unlike {name!r}")
    return str.__str__(name)  # a member of a str enum stands for its value


def _parsed(name: str, value: object, parse: Callable[[str], Any]) -> Any:
    """Text, as from a config file or a command line, is parsed. Anything else stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"{name}={value[:100]!r} is not valid: {error}") from None


def switch(name: str, value: object) -> bool:
    value = _parsed(name, value, parse_switch)
    if value not in (True, False, None):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def size(name: str, value: object) -> int:
    value = _parsed(name, value, parse_size)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} is a number of bytes, not {type(value).__name__}")
    if not 0 <= value < 2**63:
        raise ValueError(f"{name} must be 0 or more bytes, and below 2**63, not {value}")
    return int(value)


def count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is a whole number, not {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{name} must be 0 or more, not {value}")
    return value


def choice(name: str, value: object, allowed: tuple[str, ...]) -> str:
    word = value.strip().lower() if isinstance(value, str) else None
    if word is None or word not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return word


def backup(value: object) -> str | None:
    return None if value is None else choice("backup", value, ("host", "disk", "none"))


def backup_kind(enable_cpu_backup: object, enable_disk_backup: object) -> str:
    host = switch("enable_cpu_backup", enable_cpu_backup)
    disk = switch("enable_disk_backup", enable_disk_backup)
    if host and disk:
        raise ValueError(
            "choose enable_cpu_backup or enable_disk_backup, not both. To use the host first and "
            "then the disk, choose the first and set TMS_HOST_LIMIT"
        )
    return "host" if host else "disk" if disk else "none"


def timeout(seconds: object) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"timeout is a number of seconds, not {type(seconds).__name__}")
    if math.isnan(seconds) or seconds < 0:
        raise ValueError(f"timeout must be 0 or more seconds, not {seconds}")
    return float(seconds)


def progress(callback: object) -> None:
    if callback is not None and not callable(callback):
        raise TypeError(f"progress must be callable or None, not {type(callback).__name__}")
