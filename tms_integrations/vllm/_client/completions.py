"""vLLM's terms for a request and for its end."""

from typing import Any

from tms_integrations._engines.client.protocol import EngineError, FinishReason, Request


def sampling(request: Request) -> dict[str, Any]:
    return {**request.sampling, "max_tokens": request.max_new_tokens, "n": request.n, "logprobs": 0}


def finish_reason(reason: str) -> FinishReason:
    if reason == "error":
        raise EngineError("a request ended with an error; the engine's log has the cause")
    return "length" if reason == "length" else "abort" if reason == "abort" else "stop"
