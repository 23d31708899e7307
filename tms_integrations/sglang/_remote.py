"""Reads the workers' stats from a running SGLang server."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any

from tms_integrations._engines.client_http import Server, StatusError


def reports(server: Server) -> list[dict[str, Any]] | None:
    """One for each replica; empty if the plugin is off; None if this is not SGLang."""
    try:
        info = server.get("/server_info")
    except StatusError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise
    if not isinstance(info, dict) or "internal_states" not in info:
        return None
    return [state["memory_saver"] for state in info["internal_states"] if "memory_saver" in state]
