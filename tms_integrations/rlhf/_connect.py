"""Finds the client that fits an engine object or a server."""

from __future__ import annotations

from typing import Any

from tms_integrations._engines.client import Client, EngineError
from tms_integrations._engines.client_http import Server, StatusError
from tms_integrations.sglang import client as sglang_client
from tms_integrations.vllm import client as vllm_client


def engine_client(engine: Any, timeout: float) -> Client:
    """Goes by attributes, so that neither engine is imported and subclasses work."""
    if hasattr(engine, "tokenizer_manager") and hasattr(engine, "loop"):
        return sglang_client.EngineClient(engine, timeout)
    if hasattr(engine, "llm_engine") and hasattr(engine, "wake_up"):
        return vllm_client.EngineClient(engine)
    raise TypeError(
        "an engine is an sgl.Engine, a vllm.LLM, a server's URL or the handle of an EngineActor, "
        f"not {type(engine).__name__}"
    )


def server_client(server: Server) -> Client:
    if _has_route(server, "/model_info"):
        return sglang_client.ServerClient(server)
    if _has_route(server, "/is_sleeping"):
        return vllm_client.ServerClient(server)
    raise EngineError(
        f"{server.url} has neither SGLang's routes nor vLLM's; "
        "vLLM has them only when it is started with VLLM_SERVER_DEV_MODE=1"
    )


def _has_route(server: Server, route: str) -> bool:
    try:
        server.get(route)
    except StatusError as error:
        if error.status != 404:
            raise
        return False
    return True
