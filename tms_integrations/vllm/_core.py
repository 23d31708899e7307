"""What an engine core does for a pushed adapter, and for weights that a trainer shares.

Each set of hooks is put on a core object only once a client has used that feature.
"""

import functools
from collections.abc import Callable
from typing import Any

from tms_integrations._engines.plugin import patching
from tms_integrations.vllm import _targets
from tms_integrations.vllm._executor import ask_hooks, raise_failures, require_unshared

_Call = Callable[..., Any]
_UPDATES = ("start_weight_update", "start_draft_weight_update", "reload_weights", "reset_weights")

# The workers' methods by which a client uses the two features.
SET_ADAPTER, ANSWER = "memory_saver_set_adapter", "memory_saver_answer"


@functools.cache
def pushed_adapter() -> Any:
    """Each pushed adapter takes this one identity, so that a queued request gets the newest."""
    from vllm.lora.request import LoRARequest

    return LoRARequest("tms-integrations", 2_000_000_000, "tms-integrations")


def collective_rpc(
    original: _Call,
    core: Any,
    method: Any,
    timeout: float | None = None,
    args: Any = (),
    kwargs: Any = None,
) -> Any:
    """Notices the first use of either feature."""
    if method == ANSWER:
        _hooks_of(core, _SharingHooks)
    call = functools.partial(original, core, method, timeout, args, kwargs)
    if method == SET_ADAPTER:
        return _hooks_of(core, _AdapterHooks).replace(call, removes=not kwargs["adapter"])
    return call()


def unused_layers(replies: list[Any]) -> set[str]:
    """Those of an adapter's layers that no worker has. A stage of a pipeline has only some."""
    return set.intersection(*(set(reply["unused"]) for reply in replies))


def _hooks_of(core: Any, kind: Any) -> Any:
    installed = vars(core).setdefault("_memory_saver_hooks", {})
    if kind not in installed:
        installed[kind] = kind(core)
        patching.apply(kind.TARGETS, installed[kind], core)
    return installed[kind]


class _AdapterHooks:
    """Gives the pushed adapter to each request that names none."""

    TARGETS = _targets.WITH_ADAPTER

    def __init__(self, core: Any) -> None:
        self._scheduler = core.scheduler
        self._executor = core.model_executor
        self._adapter: Any = None

    def replace(self, ask_workers: Callable[[], list[Any]], *, removes: bool) -> list[Any]:
        """Unless all workers take the whole adapter, they all keep the old one."""
        taken = False
        try:
            replies = ask_workers()
            taken = not unused_layers(replies)
        finally:
            if not taken:
                undone = ask_hooks(self._executor, "adapter.undo")
                raise_failures(undone, "The new adapter failed, and the old one is lost.")
        if taken:
            self._adapter = None if removes else pushed_adapter()
            for request in self._scheduler.requests.values():
                self._fill_in(request)
        return replies

    def fill_in(self, original: _Call, request: Any, *args: Any, **kwargs: Any) -> Any:
        """Once before the prompt is hashed, and again in case the adapter has changed since."""
        self._fill_in(request)
        return original(request, *args, **kwargs)

    def _fill_in(self, request: Any) -> None:
        if request.lora_request is None or request.lora_request is pushed_adapter():
            request.lora_request = self._adapter


class _SharingHooks:
    """Refuses a call before any worker has begun it, and before any request is aborted."""

    TARGETS = _targets.WITH_SHARING

    def __init__(self, core: Any) -> None:
        self._executor = core.model_executor

    def sleep(self, original: _Call, level: int = 1, *args: Any, **kwargs: Any) -> Any:
        if level:
            require_unshared(self._executor, "release")
        return original(level, *args, **kwargs)

    def collective_rpc(self, original: _Call, method: Any, *args: Any, **kwargs: Any) -> Any:
        if method in _UPDATES:
            require_unshared(self._executor, "update")
        return original(method, *args, **kwargs)
