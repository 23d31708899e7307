"""Turns a request that the scheduler has refused into a 503, in SGLang's Python front end."""

import functools
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any

from tms_integrations._engines.plugin import patching
from tms_integrations._engines.plugin.refusals import PREFIX, AnswerRefusals, causes_of_this_request
from tms_integrations.sglang import _targets


@functools.cache
def install(app: Any) -> None:
    patching.apply(_targets.IDLE_FRONT_END, SimpleNamespace(aborted=_aborted))
    # A tokenizer worker loads plugins once its app has started, which is too late to add
    # middleware there. Around the router, SGLang's metrics and CORS also apply to the answer.
    app.router.middleware_stack = AnswerRefusals(app.router.middleware_stack)


def _aborted(
    original: Callable[..., Awaitable[Any]], manager: Any, out: Any, *args: Any, **kwargs: Any
) -> Awaitable[Any]:
    message = out["meta_info"]["finish_reason"].get("message") or ""
    if message.startswith(PREFIX):
        causes_of_this_request().append(message)
    return original(manager, out, *args, **kwargs)
