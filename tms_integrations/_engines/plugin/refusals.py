"""Gives the status 503 to an HTTP request for which an idling engine got no room, on any route."""

import contextvars
import json
from collections.abc import Awaitable, Callable
from typing import Any

PREFIX = "tms-integrations: "  # An engine's reason for ending such a request starts with this.

# The Responses API sends these events before it asks the engine.
_OPENING_EVENTS = (b"event: response.created", b"event: response.in_progress")
_causes: contextvars.ContextVar[list[str]] = contextvars.ContextVar("causes")


def causes_of_this_request() -> list[str]:
    """Call in the HTTP request's task. A cause that is added to the list becomes the answer."""
    return _causes.get([])


class AnswerRefusals:
    """ASGI middleware. A stream's status waits for its first event, so that it can be 503 too."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        causes: list[str] = []
        waiting: list[dict[str, Any]] = []
        begun = False

        async def send_unless_refused(message: dict[str, Any]) -> None:
            nonlocal begun
            if not begun:
                if causes or _only_opens(message):
                    waiting.append(message)
                    return
                begun = True
                for earlier in waiting:
                    await send(earlier)
            await send(message)

        token = _causes.set(causes)
        try:
            await self._app(scope, receive, send_unless_refused)
        except Exception:
            if begun or not causes:
                raise
        finally:
            _causes.reset(token)
        if causes and not begun:
            await _send_503(send, causes[0])


def _only_opens(message: dict[str, Any]) -> bool:
    if message["type"] == "http.response.start":
        return True
    return bool(message.get("more_body")) and bytes(message["body"]).startswith(_OPENING_EVENTS)


async def _send_503(send: Any, cause: str) -> None:
    error = {"message": cause, "type": "ServiceUnavailableError", "param": None, "code": 503}
    body = json.dumps({"error": error}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 503, "headers": headers})
    await send({"type": "http.response.body", "body": body})
