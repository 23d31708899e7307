"""Brings the workers' figures to the /metrics of a single API server.

With several API servers vLLM shares metrics between processes, and the workers publish their own.
"""

import asyncio
import importlib
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from tms_integrations._engines.plugin import metrics
from tms_integrations._engines.plugin.patching import wrap

# An engine that is busy, waiting for memory say, is scraped with its last known figures.
_PATIENCE_SECONDS = 1.0

logger = logging.getLogger("vllm.tms_integrations")


def install(in_effect: Callable[[Any], bool]) -> None:
    def attach(original: Callable[[Any], None], app: Any) -> None:
        original(app)
        if in_effect(getattr(app.state, "args", None)) and not metrics.shared_between_processes():
            app.add_middleware(RefreshOnScrape, state=app.state)

    routers = importlib.import_module("vllm.entrypoints.serve.instrumentator")
    wrap(routers, "register_instrumentator_api_routers", attach)


class RefreshOnScrape:
    """ASGI middleware that asks the workers for their stats before /metrics is rendered."""

    def __init__(self, app: Callable[..., Awaitable[None]], state: Any) -> None:
        self._app = app
        self._state = state
        self._refresh: asyncio.Task[None] | None = None

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "http" and scope["path"].rstrip("/").endswith("/metrics"):
            if self._refresh is None or self._refresh.done():
                self._refresh = asyncio.create_task(self._fetch())
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(asyncio.shield(self._refresh), _PATIENCE_SECONDS)
        await self._app(scope, receive, send)

    async def _fetch(self) -> None:
        try:
            for report in await _reports(self._state.engine_client):
                metrics.publish(report)
        except Exception as error:  # vLLM's own metrics are served whatever happens to ours.
            logger.warning("tms-integrations could not refresh its metrics: %s", error)


async def _reports(engine: Any) -> list[dict[str, Any]]:
    # collective_rpc answers for the first data-parallel replica only.
    ask_all = getattr(getattr(engine, "engine_core", None), "call_utility_all_async", None)
    if ask_all is None:
        return list(await engine.collective_rpc("memory_saver_stats"))
    replicas = await ask_all("collective_rpc", "memory_saver_stats", None, (), None)
    return [report for replica in replicas for report in replica]
