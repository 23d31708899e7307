"""Keeps an engine of several workers in step when a call fails on some of them.

vLLM stops reading its workers' replies at the first exception, and takes the unread ones for the
answers to later calls. So the workers return their failures, and the executor raises.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tms_integrations._base.errors import MemorySaverError
from tms_integrations._engines.plugin.failures import Failure, attempt

_Call = Callable[..., Any]


class ExecutorHooks:
    def __init__(self, in_effect: Callable[[Any], bool]) -> None:
        self._in_effect = in_effect

    def _guards(self, executor: Any) -> bool:
        return executor.parallel_config.world_size > 1 and self._in_effect(executor.model_config)

    def collective_rpc(
        self,
        original: _Call,
        core: Any,
        method: Any,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Every call that a user or a server makes to the workers passes through here."""
        if not (isinstance(method, str) and self._guards(core.model_executor)):
            return original(core, method, timeout, args, kwargs)
        replies = original(core, _call_worker, timeout, (method, args, kwargs or {}), None)
        _raise_failures(replies, f"{method} failed.")
        return replies

    def sleep_or_wake(self, original: _Call, executor: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._guards(executor):
            return original(executor, *args, **kwargs)
        rpc = executor.collective_rpc

        def agreeing_rpc(method: Any, *rest: Any, **options: Any) -> Any:
            if method == "sleep":
                return _sleep(executor, rpc, options["kwargs"]["level"])
            if method == "wake_up":
                return _wake(rpc, options["kwargs"]["tags"])
            return rpc(method, *rest, **options)

        executor.collective_rpc = agreeing_rpc
        try:
            return original(executor, *args, **kwargs)
        finally:
            executor.collective_rpc = rpc


def _sleep(executor: Any, rpc: _Call, level: int) -> None:
    """No worker unmaps anything until every worker has room for its backup."""
    _raise_failures(rpc(_call_hooks, args=("reserve_backup", level)), "The engine is not asleep.")
    replies = rpc(_call_worker, args=("sleep", (level,), {}))
    failed = [isinstance(reply, Failure) for reply in replies]
    state = "The engine is not asleep."
    if any(failed) and not all(failed):
        state = "Some workers are asleep: wake the engine up before anything else."
        executor.sleeping_tags |= {"weights", "kv_cache"}
        if not executor.is_sleeping:  # A plain attribute in older releases.
            executor.is_sleeping = True
    _raise_failures(replies, state)


def _wake(rpc: _Call, tags: list[str] | None) -> None:
    replies = rpc(_call_hooks, args=("take_memory", tags))
    if any(isinstance(reply, Failure) for reply in replies):
        rpc(_call_hooks, args=("give_memory_back",))
    _raise_failures(replies, "The engine stays asleep.")
    _raise_failures(rpc(_call_worker, args=("wake_up", (tags,), {})), "Wake the engine again.")


def _call_worker(worker: Any, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return attempt(lambda: getattr(worker, method)(*args, **kwargs))


def _call_hooks(worker: Any, method: str, *args: Any) -> Any:
    """A worker that kept vLLM's allocator has no hooks, and nothing to do."""
    hooks = getattr(worker, "_memory_saver", None)
    return hooks and _call_worker(hooks, method, args, {})


def _raise_failures(replies: list[Any], state: str) -> None:
    ranks_of: dict[Failure, list[str]] = {}
    for rank, reply in enumerate(replies):
        if isinstance(reply, Failure):
            ranks_of.setdefault(reply, []).append(str(rank))
    if ranks_of:
        reasons = (f"Worker {', '.join(ranks)}: {failure}" for failure, ranks in ranks_of.items())
        raise MemorySaverError(" ".join([state, *reasons]))
