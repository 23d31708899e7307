"""Carries a failed resume, or before SGLang 1.0 a failed release, to whoever asked for it.

SGLang's reply to a resume has no field for a failure, and an exception in the scheduler ends the
server. The reply's request id is unused and survives both wire formats, so it carries the failure.
"""

import json
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from tms_integrations._engines.plugin.failures import Failure
from tms_integrations._engines.plugin.refusals import causes_of_this_request

_PREFIX = "tms-integrations failure: "


def attach(reply: Any, failure: Failure) -> Any:
    reply.rid = _PREFIX + json.dumps([failure.kind, failure.message])
    return reply


def carried_by(reply: Any) -> Failure | None:
    text = getattr(reply, "rid", None)
    if isinstance(text, str) and text.startswith(_PREFIX):
        return Failure(*json.loads(text.removeprefix(_PREFIX)))
    return None


def in_release_reply(reply: Any) -> Failure | None:
    """Since SGLang 1.0, this reply has fields of its own for a refusal."""
    if getattr(reply, "success", True):
        return carried_by(reply)
    return Failure("MemorySaverError", reply.message)


def check(reply: Any) -> Any:
    """Return `reply`, or raise the failure that it carries."""
    failure = carried_by(reply)
    if failure is None:
        return reply
    error: Any = failure.as_error()
    # SGLang's HTTP server answers with this attribute.
    may_pass = failure.kind == "OutOfMemoryError"
    error.status_code = (
        HTTPStatus.SERVICE_UNAVAILABLE if may_pass else HTTPStatus.INTERNAL_SERVER_ERROR
    )
    if may_pass:  # With idling, that may hit any route, and most ignore the attribute.
        causes_of_this_request().append(failure.message)
    raise error


async def raise_from_replies(
    call: Callable[..., Awaitable[list[Any]]], *args: Any, **kwargs: Any
) -> list[Any]:
    """A hook around the call that collects one reply from each data-parallel replica."""
    replies = await call(*args, **kwargs)
    for reply in replies:
        check(reply)
    return replies
