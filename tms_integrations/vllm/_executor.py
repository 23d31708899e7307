"""Keeps an engine of several workers in step when a call fails on some of them.

vLLM stops reading its workers' replies at the first exception, and takes the unread ones for the
answers to later calls. So the workers return their failures, and the executor raises.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tms_integrations._base.errors import MemorySaverError
from tms_integrations._engines.plugin.failures import Failure, attempt

_Call = Callable[..., Any]
_TAGS = {"weights", "kv_cache"}

# The steps by which a server keeps its data-parallel replicas in step. See `_STEPS`.
RESERVE, TAKE, GIVE_BACK = "memory_saver_reserve", "memory_saver_take", "memory_saver_give_back"
RELEASE_CACHE = "memory_saver_release_cache"  # for releases that cannot do it themselves


class ExecutorHooks:
    def __init__(self, in_effect: Callable[[Any], bool]) -> None:
        self._in_effect = in_effect

    def _guards(self, executor: Any) -> bool:
        config = executor.model_config
        has_peers = executor.parallel_config.world_size > 1
        return self._in_effect(config) if has_peers or _waits_for_other_engines(executor) else False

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
        if isinstance(method, str) and method in _STEPS:
            return _STEPS[method](core.model_executor, *args)
        if not (isinstance(method, str) and self._guards(core.model_executor)):
            return original(core, method, timeout, args, kwargs)
        replies = original(core, _call_worker, timeout, (method, args, kwargs or {}), None)
        raise_failures(replies, f"{method} failed.")
        return replies

    def sleep_even_if_half_awake(
        self, original: _Call, executor: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """For releases that skip a sleep while any tag is asleep. Our allocator can do it."""
        if not self._in_effect(executor.model_config):
            return original(executor, *args, **kwargs)
        executor.is_sleeping = "weights" in executor.sleeping_tags
        try:
            return self.sleep_or_wake(original, executor, *args, **kwargs)
        finally:
            executor.is_sleeping = bool(executor.sleeping_tags)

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


def suspends_communicators(model_config: Any) -> bool:
    """Whether each sleep and wake has a step that all of NCCL's ranks have to take together."""
    return bool(getattr(model_config, "enable_nccl_comm_suspend", False))


def ask_hooks(executor: Any, method: str, *args: Any) -> list[Any]:
    """Call a method of each worker's `WorkerHooks`. A worker that fails replies with a Failure."""
    return list(executor.collective_rpc(_call_hooks, args=(method, *args)))


def require_unshared(executor: Any, action: str) -> None:
    raise_failures(ask_hooks(executor, "require_unshared", action), "Nothing was changed.")


def release_cache(executor: Any) -> list[Any]:
    """Release only the KV cache. After a failure too, it counts as asleep."""
    replies = ask_hooks(executor, "release_cache")
    executor.sleeping_tags.add("kv_cache")
    if not executor.is_sleeping:  # In older releases, it does not follow from the tags.
        executor.is_sleeping = True
    raise_failures(replies, "The KV cache was not released.")
    return replies


def _waits_for_other_engines(executor: Any) -> bool:
    parallel = executor.parallel_config
    return suspends_communicators(executor.model_config) and (
        parallel.data_parallel_size > 1
        or parallel.distributed_executor_backend == "external_launcher"
    )


def _sleep(executor: Any, rpc: _Call, level: int) -> None:
    """No worker unmaps anything until every worker has room for its backup."""
    awaited = _waits_for_other_engines(executor)
    if not awaited:  # Workers that are awaited have to begin the sleep, even if it will fail.
        _reserve(rpc, level)
    replies = rpc(_call_worker, args=("sleep", (level,), {}))
    failed = [isinstance(reply, Failure) for reply in replies]
    state = "The engine is not asleep."
    if any(failed) and (awaited or not all(failed)):
        state = "Some workers are asleep: wake the engine up before anything else."
        executor.sleeping_tags |= _TAGS
    elif any(failed) and suspends_communicators(executor.model_config):
        rpc(_call_worker, args=("wake_up", (sorted(_TAGS - executor.sleeping_tags),), {}))
    raise_failures(replies, state)


def _reserve(rpc: _Call, level: int) -> None:
    raise_failures(rpc(_call_hooks, args=("reserve_backup", level)), "The engine is not asleep.")


def _wake(rpc: _Call, tags: list[str] | None) -> None:
    _take(rpc, tags)
    raise_failures(rpc(_call_worker, args=("wake_up", (tags,), {})), "Wake the engine again.")


def _take(rpc: _Call, tags: list[str] | None) -> None:
    raise_failures(try_to_take(rpc, tags), "The engine stays asleep.")


def try_to_take(rpc: _Call, tags: list[str] | None, timeout: float | None = None) -> list[Any]:
    """Every worker takes its memory, or none does. Returns their replies."""
    replies: list[Any] = rpc(_call_hooks, args=("take_memory", tags, timeout))
    if any(isinstance(reply, Failure) for reply in replies):
        rpc(_call_hooks, args=("give_memory_back",))
    return replies


def _reserve_step(executor: Any, level: int) -> None:
    if "weights" not in executor.sleeping_tags:
        _reserve(executor.collective_rpc, level)


def _take_step(executor: Any, tags: list[str] | None) -> None:
    if _would_wake(executor, tags):
        _take(executor.collective_rpc, tags)


def _give_back_step(executor: Any, tags: list[str] | None) -> None:
    if _would_wake(executor, tags):
        executor.collective_rpc(_call_hooks, args=("give_memory_back",))


def _would_wake(executor: Any, tags: list[str] | None) -> bool:
    """vLLM ignores a wake that names any tag which is not asleep."""
    return bool(executor.sleeping_tags and executor.sleeping_tags.issuperset(tags or ()))


_STEPS: Mapping[str, _Call] = {
    RESERVE: _reserve_step,
    TAKE: _take_step,
    GIVE_BACK: _give_back_step,
    RELEASE_CACHE: release_cache,
}


def _call_worker(worker: Any, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return attempt(lambda: operator.attrgetter(method)(worker)(*args, **kwargs))


def _call_hooks(worker: Any, method: str, *args: Any) -> Any:
    """A worker that kept vLLM's allocator has no hooks, and nothing to do."""
    hooks = getattr(worker, "_memory_saver", None)
    return hooks and _call_worker(hooks, method, args, {})


def raise_failures(replies: list[Any], state: str) -> None:
    ranks_of: dict[Failure, list[str]] = {}
    for rank, reply in enumerate(replies):
        if isinstance(reply, Failure):
            ranks_of.setdefault(reply, []).append(str(rank))
    if ranks_of:
        reasons = (f"Worker {', '.join(ranks)}: {failure}" for failure, ranks in ranks_of.items())
        raise MemorySaverError(" ".join([state, *reasons]))
