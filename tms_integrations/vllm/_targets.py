"""Everything that the plugin patches in vLLM, with the name of each hook."""

from tms_integrations._engines.plugin.support import Release
from tms_integrations.vllm._releases import Features

_ARGUMENTS = "vllm.engine.arg_utils"
_CORE = "vllm.v1.engine.core:EngineCore"
_EXECUTOR = "vllm.v1.executor.abstract:Executor"
_FRONT = "vllm.v1.engine.async_llm:AsyncLLM"
_OUTPUTS = "vllm.v1.engine.output_processor"
_RELOAD = "vllm.model_executor.model_loader.reload"
_ROUTERS = "vllm.entrypoints.serve.instrumentator:register_instrumentator_api_routers"
_SNAPSHOT = "vllm.utils.mem_utils:MemorySnapshot.measure"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"

# These stay when the plugin is off, so that a launch with --enable-memory-saver still starts.
ARGUMENTS = {
    f"{_ARGUMENTS}:EngineArgs.__init__": "accept_keyword",
    f"{_ARGUMENTS}:AsyncEngineArgs.__init__": "accept_keyword",
    f"{_ARGUMENTS}:EngineArgs.add_cli_args": "add_flag",
}

WORKER_START = {"vllm.v1.worker.worker_base:WorkerWrapperBase.init_device": "init_device"}

# Patched on an engine core, once a client has pushed an adapter or has asked about the weights.
WITH_ADAPTER = {f"{_CORE}.preprocess_add_request": "fill_in", f"{_CORE}.add_request": "fill_in"}
WITH_SHARING = {f"{_CORE}.sleep": "sleep", f"{_CORE}.collective_rpc": "collective_rpc"}
# What `_adapters` needs of vLLM's LoRA managers.
LORA = (
    "vllm.lora.worker_manager:WorkerLoRAManager._load_adapter",
    "vllm.lora.model_manager:LoRAModelManager._get_lora_layer_weights",
)

# Patched only with TMS_IDLE_SLEEP: on the classes, on the core object, and on each worker object.
IDLE = {
    f"{_EXECUTOR}.__init__": "start",
    f"{_CORE}Proc.process_input_sockets": "read_inputs",
    f"{_CORE}Proc.run_busy_loop": "run",
    "vllm.v1.engine.core_client:InprocClient.__init__": "core_without_loop",
    f"{_OUTPUTS}:RequestOutputCollector.__init__": "refusals.new_collector",
    f"{_OUTPUTS}:OutputProcessor.process_outputs": "refusals.process_outputs",
    _ROUTERS: "refusals.routers",
}
_ON_IDLE_CORE = {
    f"{_CORE}Proc._handle_client_request": "handle_input",
    f"{_CORE}Proc._process_engine_step": "step",
    f"{_CORE}.collective_rpc": "collective_rpc",
    f"{_CORE}.sleep": "sleep",
    f"{_CORE}.wake_up": "wake_up",
    f"{_CORE}.is_sleeping": "is_sleeping",
    f"{_CORE}.shutdown": "shutdown",
}
ON_IDLE_WORKER = {f"{_WORKER}.determine_available_memory": "profile"}
SNAPSHOT = {_SNAPSHOT: "measure"}


def at_load(features: Features) -> dict[str, str]:
    """Patched on the classes, when the plugin loads."""
    sleep = "sleep_or_wake" if features.releases_cache_alone else "sleep_even_if_half_awake"
    return WORKER_START | {
        f"{_EXECUTOR}.sleep": f"executor.{sleep}",
        f"{_EXECUTOR}.wake_up": "executor.sleep_or_wake",
        f"{_CORE}.collective_rpc": "collective_rpc",
        f"{_FRONT}.collective_rpc": "server.collective_rpc",
        f"{_FRONT}.sleep": "server.sleep",
        f"{_FRONT}.wake_up": "server.wake_up",
        _ROUTERS: "server.routers",
    }


def on_idle_core(features: Features) -> dict[str, str]:
    probe = {f"{_CORE}Proc.check_health_generate": "probe"} if features.has_forward_probe else {}
    return _ON_IDLE_CORE | probe


def for_idling(features: Features) -> list[str]:
    return [*IDLE, *on_idle_core(features), *ON_IDLE_WORKER, *SNAPSHOT]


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
        table[_SNAPSHOT] = "count_mapped_memory"
    if not features.reloads_layers_from_zeros:
        table[f"{_RELOAD}.meta:materialize_meta_tensor"] = "start_from_zeros"
    return table


def of(release: Release) -> list[str]:
    features = Features(release)
    return [*at_load(features), *on_worker(features), *repairs(features)]


def of_features(release: Release) -> list[str]:
    return [*WITH_ADAPTER, *WITH_SHARING, *LORA, *for_idling(Features(release))]
