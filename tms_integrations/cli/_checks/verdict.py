"""The result of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Verdict:
    status: Literal["ok", "skipped", "warning", "error"]
    detail: str
    remedy: str | None = None


def ok(detail: str) -> Verdict:
    return Verdict("ok", detail)


def skipped(detail: str) -> Verdict:
    return Verdict("skipped", detail)


def warning(detail: str, remedy: str) -> Verdict:
    """Something works, but more slowly or not in every mode."""
    return Verdict("warning", detail, remedy)


def error(detail: str, remedy: str) -> Verdict:
    """Something will not work."""
    return Verdict("error", detail, remedy)


def gib(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB"
