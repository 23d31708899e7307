"""A worker's error as a plain value, which can be sent to other ranks and raised there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Failure:
    """Holds only text, because a traceback would keep views of a trainer's GPU memory alive."""

    kind: str  # the name of the exception's class
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"

    def as_error(self) -> Exception:
        """An exception of the same class if that is one of ours, or else a MemorySaverError."""
        from tms_integrations import errors  # It imports torch, which a front end may not need.

        if self.kind in errors.__all__:
            error: Exception = getattr(errors, self.kind)(self.message)
            return error
        return errors.MemorySaverError(str(self))


def attempt(work: Callable[[], T]) -> T | Failure:
    """What `work` returns, or the failure that it raises."""
    try:
        return work()
    except Exception as error:
        return Failure(type(error).__name__, str(error))
