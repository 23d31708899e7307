"""The hooks in vLLM's API server: its data-parallel replicas, and the workers' figures in /metrics.

With several API servers vLLM shares metrics between processes, and the workers publish their own.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tms_integrations._engines.plugin import metrics
from tms_integrations.vllm._executor import GIVE_BACK, RESERVE, TAKE

# An engine that is busy, such as one that waits for memory, is scraped with its last figures.
_PATIENCE_SECONDS = 1.0


class ServerHooks:
    def __init__(self, in_effect: Callable[[Any], bool], logger: logging.Logger) -> None:
        self._in_effect = in_effect
        self._logger = logger

    def routers(self, original: Callable[[Any], None], app: Any) -> None:
        original(app)
        serves = self._in_effect(getattr(app.state, "args", None))
        if serves and not metrics.shared_between_processes():
            app.add_middleware(RefreshOnScrape, state=app.state, logger=self._logger)

    async def collective_rpc(
        self,
        original: Callable[..., Awaitable[Any]],
        engine: Any,
        method: Any,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """vLLM returns only the first data-parallel replica's results. Ours are needed from all."""
        ours = isinstance(method, str) and method.startswith("memory_saver_")
        if not (ours and self._has_replicas(engine)):
            return await original(engine, method, timeout, args, kwargs)
        replicas = await _ask_replicas(engine, method, args, kwargs, timeout)
        return [result for replica in replicas for result in replica]

    async def sleep(
        self,
        original: Callable[..., Awaitable[Any]],
        engine: Any,
        level: int = 1,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """No replica sleeps unless all have room for their backups."""
        if level and self._has_replicas(engine):
            await _ask_replicas(engine, RESERVE, (level,))
        return await original(engine, level, *args, **kwargs)

    async def wake_up(
        self, original: Callable[..., Awaitable[Any]], engine: Any, tags: list[str] | None = None
    ) -> Any:
        """No replica wakes unless all have got their memory."""
        memory = tags and [tag for tag in tags if tag != "scheduling"]
        if memory != [] and self._has_replicas(engine):
            try:
                await _ask_replicas(engine, TAKE, (memory,))
            except Exception:
                await _ask_replicas(engine, GIVE_BACK, (memory,))
                raise
        return await original(engine, tags)

    def _has_replicas(self, engine: Any) -> bool:
        config = engine.vllm_config
        several = config.parallel_config.data_parallel_size > 1
        return several and self._in_effect(config.model_config)


async def _ask_replicas(
    engine: Any,
    method: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = None,
) -> list[Any]:
    """The answer of each replica behind this server. A failure is raised once all have ended."""
    client = engine.engine_core
    calls = (
        client._call_utility_async("collective_rpc", method, timeout, args, kwargs, engine=replica)
        for replica in client.core_engines
    )
    answers = await asyncio.gather(*calls, return_exceptions=True)
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    return answers


class RefreshOnScrape:
    """ASGI middleware that asks the workers for their stats before /metrics is rendered."""

    def __init__(
        self, app: Callable[..., Awaitable[None]], state: Any, logger: logging.Logger
    ) -> None:
        self._app = app
        self._state = state
        self._logger = logger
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
            for report in await self._state.engine_client.collective_rpc("memory_saver_stats"):
                metrics.publish(report)
        except Exception as error:  # vLLM's own metrics are served whatever happens to ours.
            self._logger.warning("tms-integrations could not refresh its metrics: %s", error)
