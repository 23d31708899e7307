"""Switches, sizes and times, as people type and read them."""

import math
import re
from decimal import Decimal

_ON = {"1", "true", "t", "yes", "y", "on"}
_OFF = {"0", "false", "f", "no", "n", "off"}
_NUMBER = r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_SECONDS_IN = {
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
    "ms": 0.001,
}


def parse_switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in _ON | _OFF:
        raise ValueError("expected 1, true, yes or on, or 0, false, no or off")
    return word in _ON


def parse_size(text: str) -> int:
    """Bytes. `64G` and `64GiB` count in powers of 1024, and `64GB` in powers of 1000."""
    match = re.fullmatch(_NUMBER + r"\s*(?:([kmgt])(i?)(b?)|b?)", text.strip().lower())
    if match is None:
        raise ValueError("expected a size such as 512MiB, 64G or 1.5 TB")
    number, prefix, binary, byte = match.groups()
    unit = 1000 if byte and not binary else 1024
    return int(Decimal(number) * unit ** ("kmgt".index(prefix) + 1 if prefix else 0))


def parse_seconds(text: str) -> float:
    word = text.strip().lower()
    if word in ("inf", "forever"):
        return math.inf
    parts = re.findall(_NUMBER + r"\s*([a-z]*)", word)
    # In a time of several parts, such as 1h30m, each part needs its unit.
    is_time = re.fullmatch(rf"{_NUMBER}|({_NUMBER}\s*[a-z]+\s*){{1,4}}", word)
    if not is_time or any(unit not in _SECONDS_IN for _, unit in parts):
        raise ValueError("expected a time such as 30, 90s, 5 min, 1h30m or forever")
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)


def format_seconds(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.3g} s"


def format_bytes(nbytes: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= size:
            return f"{nbytes / size:.2f} {unit}"
    return f"{nbytes} B"
