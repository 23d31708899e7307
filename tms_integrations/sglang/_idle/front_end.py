"""Answers requests that never reach SGLang's handlers, through either of its front ends."""

from http import HTTPStatus
from typing import Any

from sglang.srt.managers import io_struct

from tms_integrations._engines.plugin.failures import Failure
from tms_integrations._engines.plugin.idle import POLL_SECONDS
from tms_integrations._engines.plugin.refusals import PREFIX
from tms_integrations.sglang import _failures, _requests
from tms_integrations.sglang._releases import Features

_POLL_MILLISECONDS = round(POLL_SECONDS * 1000)


class FrontEnd:
    def __init__(self, scheduler: Any, features: Features) -> None:
        self._scheduler = scheduler
        self._features = features
        self._channels = features.channels(scheduler)
        self._rust = scheduler.rust_server if features.has_rust_front_end else None

    def wait(self) -> None:
        """Wait for a request, but no longer than the idler may be left alone."""
        if self._rust:
            self._rust.server.wait_request(_POLL_MILLISECONDS)
        else:
            self._channels.recv_from_tokenizer.poll(_POLL_MILLISECONDS)

    def shorten_sglangs_wait(self) -> None:
        """With --sleep-on-idle, SGLang's idle loop would wait a second for a request."""
        sleeper = self._scheduler.idle_sleeper
        if self._rust:
            sleeper.timeout_ms = _POLL_MILLISECONDS
        elif sleeper is not None:
            poll = sleeper.poller.poll
            sleeper.poller.poll = lambda _: poll(_POLL_MILLISECONDS)

    def answer_probe(self, request: Any) -> None:
        """In the way in which a busy scheduler does."""
        self._scheduler.return_health_check_ipcs.append(request.http_worker_ipc)
        self._scheduler.maybe_send_health_check_signal()

    def reply(self, reply: Any, request: Any) -> None:
        if self._rust:
            self._rust.push_control_output(request, reply)
        else:
            self._channels.send_to_tokenizer.send_output(reply, request)

    def abort(self, request: Any, finished_reason: Any) -> None:
        if getattr(request, "mm_inputs", None) is not None:
            for step in self._features.drop_images:
                step(request)
        reply = io_struct.AbortReq(rid=request.rid, finished_reason=finished_reason)
        if self._rust:
            tokens = io_struct.num_input_tokens(request)
            self._rust._push_abort_frame(reply, tokens, cached_tokens=0, reasoning_tokens=0)
        else:
            self.reply(reply, request)

    def refuse(self, request: Any, cause: str) -> bool:
        """Answer with a 503. Returns False for a control request that has no reply to carry it."""
        if _requests.prompts_in(request):
            status = HTTPStatus.SERVICE_UNAVAILABLE
            self.abort(request, {"type": "abort", "status_code": status, "message": PREFIX + cause})
        elif self._rust and request.rid is not None:
            self._rust.server.push_error(request.rid, cause)
        elif isinstance(request, io_struct.RpcReqInput):  # Before 1.0, it has a socket of its own.
            return False
        elif reply := _requests.refusal(request, cause):
            self.reply(_failures.attach(reply, Failure("OutOfMemoryError", cause)), request)
        else:
            return False
        return True
