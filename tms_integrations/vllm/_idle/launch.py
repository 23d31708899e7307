"""The hooks of `_targets.IDLE`: they make room for a starting engine, and hook into its loop."""

import logging
from collections.abc import Callable
from typing import Any

from tms_integrations import settings
from tms_integrations._base.errors import MemorySaverError
from tms_integrations._engines.plugin.idle import Idler
from tms_integrations.vllm._idle.loop import Input, Loop
from tms_integrations.vllm._idle.refusals import RefusalHooks
from tms_integrations.vllm._releases import Features

_Call = Callable[..., Any]


class LaunchHooks:
    def __init__(
        self, in_effect: Callable[[Any], bool], features: Features, logger: logging.Logger
    ) -> None:
        self._in_effect = in_effect
        self._features = features
        self._logger = logger
        self._core_has_loop = True
        self._idler: Idler[Input] | None = None
        self.refusals = RefusalHooks(features)

    def core_without_loop(self, original: _Call, *args: Any, **kwargs: Any) -> None:
        self._core_has_loop = False
        try:
            original(*args, **kwargs)
        finally:
            self._core_has_loop = True

    def start(self, original: _Call, executor: Any, vllm_config: Any) -> None:
        """A core loads plugins only in its constructor, so the executor's is the first hook."""
        if not self._core_has_loop:
            self._warn("its core runs in the caller's process, with no loop of its own")
        elif not self._in_effect(vllm_config.model_config):
            self._warn("its sleep mode is off, or does not run on our core")
        elif obstacle := _obstacle(vllm_config, self._features):
            raise MemorySaverError(
                f"{settings.IDLE_SLEEP.variable} cannot work with {obstacle}. Unset it, or start "
                "vLLM without that"
            )
        else:
            name = f"vLLM {vllm_config.model_config.served_model_name}"
            replica = f"dp{vllm_config.parallel_config.data_parallel_index}"
            self._idler = Idler(name, replica, self._logger)
            share = _share_of_gpu(vllm_config.cache_config, self._features)
            self._idler.start((gpu, share) for gpu in _gpus(vllm_config))
        original(executor, vllm_config)

    def read_inputs(
        self, original: _Call, core: Any, addresses: Any, coordinator: str | None, *rest: Any
    ) -> None:
        """Lets a data-parallel replica begin its loop, and give way, while the others still start.

        Two servers that start on the same GPUs could otherwise each hold a GPU while they wait for
        the other's. The coordinator counts its subscribers, and tells a dense model nothing more.
        """
        if self._idler is None or coordinator is None:
            original(core, addresses, coordinator, *rest)
            return
        import zmq
        from vllm.utils.network_utils import make_zmq_socket

        with (
            zmq.Context() as context,
            make_zmq_socket(context, coordinator, zmq.SUB, bind=False) as subscriber,
        ):
            subscriber.subscribe(b"")
            original(core, addresses, None, *rest)

    def run(self, original: _Call, core: Any) -> Any:
        idler, self._idler = self._idler, None
        if idler is None:
            return original(core)
        with Loop(core, idler, self._features).attached():
            return original(core)

    def _warn(self, reason: str) -> None:
        variable = settings.IDLE_SLEEP.variable
        self._logger.warning("%s has no effect on this engine, because %s", variable, reason)


def _obstacle(config: Any, features: Features) -> str | None:
    parallel = config.parallel_config
    if parallel.data_parallel_size > 1:  # A replica of a dense model counts only itself.
        return "data parallelism over a mixture of experts, whose replicas step together"
    if parallel.nnodes_within_dp > 1 or parallel.distributed_executor_backend == "ray":
        return "workers on Ray or on several hosts, since engines take turns only on one host"
    if config.kv_transfer_config is not None and not features.registers_cache_again:
        return "a KV connector before vLLM 0.35, which does not tell it of a released cache"
    return None


def _share_of_gpu(cache: Any, features: Features) -> float:
    """What vLLM wants to find free."""
    if features.resolves_share_of_gpu_late:
        return float(cache.resolved_gpu_memory_utilization)
    return float(cache.gpu_memory_utilization)


def _gpus(config: Any) -> list[str]:
    """The UUID of the GPU that each worker is going to choose. This starts no CUDA."""
    from vllm.platforms import current_platform
    from vllm.platforms.interface import set_assigned_physical_gpu_ids

    parallel = config.parallel_config
    if parallel.assigned_physical_gpu_ids is not None:
        set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
    first = 0
    if parallel.data_parallel_backend != "ray":  # Ray gives each replica its own list of GPUs.
        replica = parallel.data_parallel_rank_local
        first = parallel.world_size * (parallel.data_parallel_index if replica is None else replica)
    return [current_platform.get_device_uuid(first + rank) for rank in range(parallel.world_size)]
