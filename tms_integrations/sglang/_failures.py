"""Carries a failed resume from the scheduler to whoever asked for it.

SGLang's reply to a resume has no verdict, and an exception in the scheduler ends the server. The
reply's request id is unused and survives both of SGLang's wire formats, so it carries the failure.
"""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

_MARK = "tms-integrations failure: "


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def attach(reply: Any, failure: str) -> Any:
    """Mark `reply` as failed, with the text from `describe`."""
    reply.rid = _MARK + failure
    return reply


def check(reply: Any) -> Any:
    """Return `reply`, or raise the failure that it carries."""
    carried = getattr(reply, "rid", None)
    if not (isinstance(carried, str) and carried.startswith(_MARK)):
        return reply
    from tms_integrations import errors

    failure = carried.removeprefix(_MARK)
    name, _, message = failure.partition(": ")
    kinds = {kind.__name__: kind for kind in (errors.OutOfMemoryError, errors.BackupError)}
    error: Any = kinds[name](message) if name in kinds else errors.MemorySaverError(failure)
    # SGLang's HTTP server answers with this attribute.
    retry = isinstance(error, errors.OutOfMemoryError)
    error.status_code = (
        HTTPStatus.SERVICE_UNAVAILABLE if retry else HTTPStatus.INTERNAL_SERVER_ERROR
    )
    raise error


async def raise_from_replies(
    call: Callable[..., Awaitable[list[Any]]], *args: Any, **kwargs: Any
) -> list[Any]:
    """A hook around the call that collects one reply from each data-parallel replica."""
    replies = await call(*args, **kwargs)
    for reply in replies:
        check(reply)
    return replies
