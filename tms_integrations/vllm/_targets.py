"""Everything that the plugin patches in vLLM, with the name of each hook."""

_ARGUMENTS = "vllm.engine.arg_utils"
_EXECUTOR = "vllm.v1.executor.abstract:Executor"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"

# These stay when the plugin is off, so that a launch with --enable-memory-saver still starts.
ARGUMENTS = {
    f"{_ARGUMENTS}:EngineArgs.__init__": "accept_keyword",
    f"{_ARGUMENTS}:AsyncEngineArgs.__init__": "accept_keyword",
    f"{_ARGUMENTS}:EngineArgs.add_cli_args": "add_flag",
}

WORKER_START = {"vllm.v1.worker.worker_base:WorkerWrapperBase.init_device": "init_device"}

# Patched on the classes, when the plugin loads.
AT_LOAD = WORKER_START | {
    f"{_EXECUTOR}.sleep": "executor.sleep_or_wake",
    f"{_EXECUTOR}.wake_up": "executor.sleep_or_wake",
    "vllm.v1.engine.core:EngineCore.collective_rpc": "executor.collective_rpc",
    "vllm.v1.engine.async_llm:AsyncLLM.collective_rpc": "server.collective_rpc",
    "vllm.entrypoints.serve.instrumentator:register_instrumentator_api_routers": "server.routers",
}

# Patched on each worker object that our allocator serves.
ON_WORKER = {
    f"{_WORKER}.compile_or_warm_up_model": "warm_up",
    f"{_WORKER}.execute_model": "execute_model",
    f"{_WORKER}.sleep": "sleep",
    f"{_WORKER}.wake_up": "wake_up",
    f"{_WORKER}.start_weight_update": "updates.start",
    f"{_WORKER}.update_weights": "updates.load",
    f"{_WORKER}.finish_weight_update": "updates.finish",
    f"{_WORKER}.reload_weights": "updates.reload",
}
