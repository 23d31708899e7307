"""Turns a request that the engine core has refused into a 503, on any route of the API server.

The core ends such a request with an error, and gives the cause as its reason to stop.
"""

from collections.abc import Callable
from typing import Any

from tms_integrations._base.errors import MemorySaverError
from tms_integrations._engines.plugin.refusals import PREFIX, AnswerRefusals, causes_of_this_request
from tms_integrations.vllm._releases import Features

_Call = Callable[..., Any]


def refusal(request_id: str, cause: str, features: Features) -> Any:
    """The core's last output for a request that it has refused."""
    from vllm.v1 import engine

    output = engine.EngineCoreOutput(
        request_id, [], finish_reason=engine.FinishReason.ERROR, stop_reason=PREFIX + cause
    )
    if features.ends_requests_with_errors:  # The Rust front end has none of the hooks below.
        output.error = engine.RequestError("no_gpu_memory", PREFIX + cause, retryable=True)
    return output


class RefusalHooks:
    def __init__(self, features: Features) -> None:
        self._features = features

    def routers(self, original: Callable[[Any], None], app: Any) -> None:
        original(app)
        app.add_middleware(AnswerRefusals)

    def new_collector(self, original: _Call, collector: Any, *args: Any, **kwargs: Any) -> None:
        """This runs in the HTTP request's task. The outputs arrive in another."""
        original(collector, *args, **kwargs)
        collector.memory_saver_causes = causes_of_this_request()

    def process_outputs(
        self, original: _Call, processor: Any, outputs: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        rest = [one for one in outputs if not (one.stop_reason and self._raised(processor, one))]
        return original(processor, rest, *args, **kwargs)

    def _raised(self, processor: Any, output: Any) -> bool:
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
        retryable = self._features.has_retryable_errors
        state.queue.put(
            (exceptions.RetryableRequestError if retryable else MemorySaverError)(cause)
        )
        return True
