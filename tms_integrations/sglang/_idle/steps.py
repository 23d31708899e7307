"""A step of the idler as a request, which SGLang hands to all ranks like any other."""

from typing import Any

from sglang.srt.managers import io_struct

from tms_integrations._engines.plugin.idle import Step

_KEY = "tms-integrations step"


def as_request(step: Step) -> Any:
    return io_struct.SetInternalStateReq(server_args={_KEY: step})


def in_request(request: Any) -> Step | None:
    """No client can send a step, because what comes through a front end is plain data."""
    step = request.server_args.get(_KEY)
    return step if isinstance(step, Step) else None
