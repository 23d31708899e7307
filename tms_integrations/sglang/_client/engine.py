"""The client of an engine in this process."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from tms_integrations._engines.client import event_loop
from tms_integrations._engines.client.protocol import (
    EngineError,
)
from tms_integrations._engines.wording import printable
from tms_integrations.sglang._client.base import OPERATIONS, BaseClient, T
from tms_integrations.sglang._traits import Info


class EngineClient(BaseClient):
    """An `sgl.Engine` in this process."""

    def __init__(self, engine: Any, timeout: float) -> None:
        self._engine = engine
        self._manager = engine.tokenizer_manager
        self._timeout = timeout

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        bound = getattr(self._manager, "event_loop", None)
        loop = bound or self._engine.loop
        if loop is not event_loop.running_here():
            return event_loop.run(coroutine, loop)
        # The engine was made inside the loop that is now waiting for this call.
        if bound is None:
            with contextlib.closing(asyncio.new_event_loop()) as own:
                try:
                    return event_loop.run(coroutine, own)
                finally:
                    event_loop.run(self._unbind(), own)
        coroutine.close()
        raise EngineError(
            "this sgl.Engine is tied to the event loop that is making this call, so the call would "
            "block it. Make the call in a thread: await asyncio.to_thread(rollout.generate, ...)"
        )

    async def _unbind(self) -> None:
        """SGLang ties itself to the loop of its first call. Undo that, so any loop can be next."""
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._manager.asyncio_tasks -= tasks
        self._manager.event_loop = None

    def _call(self, operation: str, **fields: Any) -> Any:
        # Engine has no method to pause with, so every call goes to its tokenizer manager.
        from sglang.srt.managers import io_struct

        if operation == "update_weight_version" and not self._features.has_version_method:
            return self._manager._update_weight_version_if_provided(fields["new_version"])
        request = getattr(io_struct, OPERATIONS[operation][0])(**fields)
        reply = self._run(getattr(self._manager, operation)(request))
        if isinstance(reply, tuple) and not reply[0]:
            raise EngineError(f"{operation} failed: {printable(reply[1])}")
        return reply[1] if isinstance(reply, tuple) else reply

    def _flush_when_idle(self) -> None:
        reply = self._run(self._manager.flush_cache(timeout_s=self._timeout))
        if not reply.success:
            raise EngineError(f"flush_cache failed: {reply.message}")

    def _server_info(self, read: Callable[[Info], T]) -> T:
        from sglang.version import __version__

        states = self._run(self._manager.get_internal_state())
        # Each state starts with the server's arguments.
        return read({**states[0], "internal_states": states, "version": __version__})

    def _admits_requests(self) -> bool:
        return not self._manager.is_pause

    def _generate(self, read: Callable[[Any], T], **request: Any) -> T:
        return read(self._run(self._engine.async_generate(**request)))
