"""Drives an SGLang engine or server for `rlhf`."""

from typing import Any

from tms_integrations._engines.client.http import Server, field
from tms_integrations.sglang._client.engine import EngineClient
from tms_integrations.sglang._client.server import ServerClient

__all__ = ["ENGINE_KIND", "SERVER_KIND", "EngineClient", "ServerClient", "for_engine", "for_server"]

ENGINE_KIND = "an sgl.Engine"
SERVER_KIND = "an SGLang server"


def for_engine(engine: Any, timeout: float) -> EngineClient | None:
    """A client if `engine` has the attributes of an `sgl.Engine`, or else None."""
    fits = hasattr(engine, "tokenizer_manager") and hasattr(engine, "loop")
    return EngineClient(engine, timeout) if fits else None


def for_server(server: Server) -> ServerClient | None:
    """A client if `server` has SGLang's routes, or else None."""
    return (
        ServerClient(server) if server.has_route("/model_info", field("model_path", str)) else None
    )
