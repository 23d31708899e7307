"""Drives a `vllm.LLM` or a vLLM server for `rlhf`."""

from typing import Any

from tms_integrations._engines.client.http import Server, field
from tms_integrations.vllm._client.engine import EngineClient
from tms_integrations.vllm._client.server import ServerClient

__all__ = ["ENGINE_KIND", "SERVER_KIND", "EngineClient", "ServerClient", "for_engine", "for_server"]

ENGINE_KIND = "a vllm.LLM"
SERVER_KIND = "a vLLM server that was started with VLLM_SERVER_DEV_MODE=1"


def for_engine(engine: Any) -> EngineClient | None:
    """A client if `engine` has the attributes of a `vllm.LLM`, or else None."""
    fits = hasattr(engine, "llm_engine") and hasattr(engine, "wake_up")
    return EngineClient(engine) if fits else None


def for_server(server: Server) -> ServerClient | None:
    """A client if `server` has vLLM's development routes, or else None."""
    return (
        ServerClient(server)
        if server.has_route("/is_sleeping", field("is_sleeping", bool))
        else None
    )
