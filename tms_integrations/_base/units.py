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
    **dict.fromkeys(["h", "hour", "hours"], 3600.0),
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
    match = re.fullmatch(_NUMBER + r"\s*([a-z]*)", word)
    if match is None or match[2] not in _SECONDS_IN:
        raise ValueError("expected a time such as 30, 90s or 5 min")
    return float(match[1]) * _SECONDS_IN[match[2]]


def format_bytes(nbytes: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= size:
            return f"{nbytes / size:.2f} {unit}"
    return f"{nbytes} B"
