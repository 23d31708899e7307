"""Everything that the plugin patches in vLLM, with the name of each hook."""

from tms_integrations._engines.plugin.support import Release
from tms_integrations.vllm._releases import Features

_ARGUMENTS = "vllm.engine.arg_utils"
_EXECUTOR = "vllm.v1.executor.abstract:Executor"
_FRONT = "vllm.v1.engine.async_llm:AsyncLLM"
_RELOAD = "vllm.model_executor.model_loader.reload"
_SERVE = "vllm.entrypoints.serve"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"

# These stay when the plugin is off, so that a launch with --enable-memory-saver still starts.
ARGUMENTS = {
    f"{_ARGUMENTS}:EngineArgs.__init__": "accept_keyword",
    f"{_ARGUMENTS}:AsyncEngineArgs.__init__": "accept_keyword",
    f"{_ARGUMENTS}:EngineArgs.add_cli_args": "add_flag",
}

WORKER_START = {"vllm.v1.worker.worker_base:WorkerWrapperBase.init_device": "init_device"}


def at_load(features: Features) -> dict[str, str]:
    """Patched on the classes, when the plugin loads."""
    sleep = "sleep_or_wake" if features.releases_cache_alone else "sleep_even_if_half_awake"
    return WORKER_START | {
        f"{_EXECUTOR}.sleep": f"executor.{sleep}",
        f"{_EXECUTOR}.wake_up": "executor.sleep_or_wake",
        "vllm.v1.engine.core:EngineCore.collective_rpc": "executor.collective_rpc",
        f"{_FRONT}.collective_rpc": "server.collective_rpc",
        f"{_FRONT}.sleep": "server.sleep",
        f"{_FRONT}.wake_up": "server.wake_up",
        f"{_SERVE}.instrumentator:register_instrumentator_api_routers": "server.routers",
    }


def on_worker(features: Features) -> dict[str, str]:
    """Patched on each worker object that our allocator serves."""
    table = {
        f"{_WORKER}.compile_or_warm_up_model": "warm_up",
        f"{_WORKER}.execute_model": "execute_model",
        f"{_WORKER}.sleep": "sleep",
        f"{_WORKER}.wake_up": "wake_up",
        f"{_WORKER}.init_weight_transfer_engine": "updates.join",
        f"{_WORKER}.start_weight_update": "updates.start",
        f"{_WORKER}.update_weights": "updates.load",
        f"{_WORKER}.finish_weight_update": "updates.finish",
        f"{_WORKER}.reload_weights": "updates.reload",
    }
    if not features.tells_allocator_of_shutdown:
        table[f"{_WORKER}.shutdown"] = "shutdown"
    return table


def repairs(features: Features) -> dict[str, str]:
    """Patched once in a process that our allocator serves."""
    table = {}
    if not features.sizes_cache_by_free_memory:
        table["vllm.utils.mem_utils:MemorySnapshot.measure"] = "count_mapped_memory"
    if not features.reloads_layers_from_zeros:
        table[f"{_RELOAD}.meta:materialize_meta_tensor"] = "start_from_zeros"
    return table


def of(release: Release) -> list[str]:
    features = Features(release)
    return [*at_load(features), *on_worker(features), *repairs(features)]
