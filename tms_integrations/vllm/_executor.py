"""Keeps an engine of several workers in step when a sleep or wake fails on some of them.

vLLM stops reading its workers' replies at the first exception, and takes the unread ones for the
answers to later calls. So the workers return their failures, and the executor raises.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.executor.abstract import Executor

from tms_integrations._engines.plugin.patching import wrap


def install(in_effect: Callable[[Any], bool]) -> None:
    def hook(original: Callable[..., Any], executor: Any, *args: Any, **kwargs: Any) -> Any:
        if executor.parallel_config.world_size == 1 or not in_effect(executor.model_config):
            return original(executor, *args, **kwargs)
        rpc = executor.collective_rpc

        def careful_rpc(method: Any, *rest: Any, **options: Any) -> Any:
            if method == "sleep":
                return _sleep(executor, rpc, options["kwargs"]["level"])
            if method == "wake_up":
                _take_memory(rpc, options["kwargs"]["tags"])
            return rpc(method, *rest, **options)

        executor.collective_rpc = careful_rpc
        try:
            return original(executor, *args, **kwargs)
        finally:
            executor.collective_rpc = rpc

    wrap(Executor, "sleep", hook)
    wrap(Executor, "wake_up", hook)


def _sleep(executor: Any, rpc: Callable[..., list[Any]], level: int) -> None:
    failures = rpc(_attempt, args=("sleep", level))
    if not any(failures):
        return
    state = "The engine is not asleep."
    if not all(failures):
        state = "Some workers are asleep: wake the engine up before anything else."
        executor.sleeping_tags |= {"weights", "kv_cache"}
        if not executor.is_sleeping:  # A plain attribute in older releases.
            executor.is_sleeping = True
    _raise(failures, state)


def _take_memory(rpc: Callable[..., list[Any]], tags: list[str] | None) -> None:
    failures = rpc(_attempt, args=("take_memory", tags))
    if any(failures):
        rpc(_attempt, args=("give_memory_back",))
        _raise(failures, "The engine stays asleep.")


def _attempt(worker: Any, step: str, *args: Any) -> str | None:
    """Runs in each worker. One that kept vLLM's allocator has no hooks, and nothing to take."""
    target = worker if step == "sleep" else getattr(worker, "_memory_saver", None)
    try:
        if target is not None:
            getattr(target, step)(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _raise(failures: list[str | None], state: str) -> None:
    from tms_integrations.errors import MemorySaverError

    reasons = (f"Worker {rank}: {failure}" for rank, failure in enumerate(failures) if failure)
    raise MemorySaverError(" ".join([state, *reasons]))
