"""Turns a request that the engine core has refused into a 503, on any route of the API server.

The core ends such a request with an error, and gives the cause as its reason to stop.
"""

import contextvars
import json
from collections.abc import Awaitable, Callable
from typing import Any

from tms_integrations._base.errors import MemorySaverError

PREFIX = "tms-integrations: "

_Call = Callable[..., Any]
# Where the refusals of the current HTTP request's parts are noted.
_causes: contextvars.ContextVar[list[str]] = contextvars.ContextVar("causes")


class RefusalHooks:
    def routers(self, original: Callable[[Any], None], app: Any) -> None:
        original(app)
        app.add_middleware(AnswerRefusals)

    def new_collector(self, original: _Call, collector: Any, *args: Any, **kwargs: Any) -> None:
        """This runs in the HTTP request's task. The outputs arrive in another."""
        original(collector, *args, **kwargs)
        collector.memory_saver_causes = _causes.get([])

    def process_outputs(
        self, original: _Call, processor: Any, outputs: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        passed_on = [one for one in outputs if not (one.stop_reason and _raised(processor, one))]
        return original(processor, passed_on, *args, **kwargs)


def _raised(processor: Any, output: Any) -> bool:
    """Raise a refusal in the task that waits for the request, which then aborts it.

    An `LLM` object has no such task. Its caller gets the output, with the cause in it.
    """
    from vllm import exceptions
    from vllm.v1.engine import FinishReason

    cause, state = str(output.stop_reason), processor.request_states.get(output.request_id)
    refused = output.finish_reason == FinishReason.ERROR and cause.startswith(PREFIX)
    if not refused or state is None or state.queue is None:
        return False
    state.queue.memory_saver_causes.append(cause)
    state.queue.put(getattr(exceptions, "RetryableRequestError", MemorySaverError)(cause))
    return True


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
                if causes or message["type"] == "http.response.start":
                    waiting.append(message)
                    return
                begun = True
                await send(waiting.pop())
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


async def _send_503(send: Any, cause: str) -> None:
    error = {"message": cause, "type": "ServiceUnavailableError", "param": None, "code": 503}
    body = json.dumps({"error": error}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 503, "headers": headers})
    await send({"type": "http.response.body", "body": body})
