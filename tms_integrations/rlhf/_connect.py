"""Finds the client that fits an engine object or a server."""

from typing import Any

from tms_integrations._engines.client.http import Server
from tms_integrations._engines.client.protocol import Client, EngineError
from tms_integrations.sglang import client as sglang
from tms_integrations.vllm import client as vllm


def engine_client(engine: Any, timeout: float) -> Client:
    if client := sglang.for_engine(engine, timeout) or vllm.for_engine(engine):
        return client
    raise TypeError(
        f"an engine is {sglang.ENGINE_KIND}, {vllm.ENGINE_KIND}, a server's URL or the handle of "
        f"an EngineActor, not {type(engine).__name__}"
    )


def server_client(server: Server) -> Client:
    if client := sglang.for_server(server) or vllm.for_server(server):
        return client
    raise EngineError(f"{server.url} is neither {sglang.SERVER_KIND} nor {vllm.SERVER_KIND}")
