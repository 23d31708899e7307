"""Looks into the requests that reach a scheduler, and refuses one without running its handler."""

import inspect
from typing import Any

from sglang.srt.managers import io_struct

_SINGLES = (io_struct.TokenizedGenerateReqInput, io_struct.TokenizedEmbeddingReqInput)
_BATCHES = (io_struct.BatchTokenizedGenerateReqInput, io_struct.BatchTokenizedEmbeddingReqInput)


def prompts_in(request: Any) -> list[Any]:
    """The requests for one generation or embedding each. A control request has none."""
    if isinstance(request, _BATCHES):
        return list(request.batch)
    return [request] if isinstance(request, _SINGLES) else []


def refusal(request: Any, message: str) -> Any:
    """The reply that fits `request`, or None if there is none or it needs more than a verdict."""
    kind = getattr(io_struct, type(request).__name__.removesuffix("Input") + "Output", None)
    if kind is None:
        return None
    values: dict[str, Any] = {
        "success": False,
        "updated": False,
        "parameter": None,
        "server_args": {},
    }
    values |= {"message": message, "error_message": message}
    fields = inspect.signature(kind).parameters
    if any(one.default is one.empty and name not in values for name, one in fields.items()):
        return None
    return kind(**{name: value for name, value in values.items() if name in fields})
