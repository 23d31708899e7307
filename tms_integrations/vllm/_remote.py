"""Reads the workers' stats from a running vLLM server."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any

from tms_integrations._engines.client_http import Server, StatusError


def reports(server: Server) -> list[dict[str, Any]] | None:
    """One for each worker; empty if the plugin is off; None if this is not vLLM in dev mode."""
    try:
        server.get("/is_sleeping")
    except StatusError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise
    # Calling a method that the workers lack would put vLLM's executor out of step with them.
    if "tms_untagged_bytes" not in str(server.get("/metrics")):
        return []
    return list(server.post("/collective_rpc", {"method": "memory_saver_stats"})["results"])
