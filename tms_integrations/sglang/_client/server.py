"""The client of a server."""

from __future__ import annotations

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from tms_integrations._engines.client.http import Server, StatusError, nothing
from tms_integrations.sglang._client.base import OPERATIONS, BaseClient, T, as_text
from tms_integrations.sglang._traits import Info


def _plain_text(reply: Any) -> None:
    if reply.lstrip().startswith("<"):
        raise ValueError(reply)


class ServerClient(BaseClient):
    """An `sglang.launch_server`."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._timeout = server.timeout
        self._continued = False

    def _call(self, operation: str, **fields: Any) -> Any:
        if payloads := fields.get("serialized_named_tensors"):
            fields["serialized_named_tensors"] = as_text(payloads)
        if operation == "pause_generation":
            self._note_pause(True)
        reply = self._server.post(f"/{operation}", OPERATIONS[operation][1], fields, admin=True)
        if operation == "continue_generation":
            self._note_pause(False)
        return reply

    def _note_pause(self, paused: bool) -> None:
        self._continued = not paused
        if not self._features.has_ready_route:
            self._command("note_pause", paused=paused)

    def _flush_when_idle(self) -> None:
        query = {"timeout": self._server.timeout}
        self._server.post("/flush_cache", _plain_text, query=query, admin=True, grace=5)

    def _server_info(self, read: Callable[[Info], T]) -> T:
        return self._server.get("/server_info", read)

    def _admits_requests(self) -> bool:
        if not self._features.has_ready_route:
            return not any(report["paused"] for report in self.reports())
        # /ready also fails from a health check that met a release until the next health check.
        # So it is not asked once this client has told the server to continue.
        if self._continued:
            return True
        try:
            self._server.get("/ready", nothing)
        except StatusError as error:
            if error.status != HTTPStatus.SERVICE_UNAVAILABLE:
                raise
            return False
        return True

    def _generate(self, read: Callable[[Any], T], **request: Any) -> T:
        return self._server.post("/generate", read, request)
