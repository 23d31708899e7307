"""Everything that the plugin patches in SGLang, with the name of each hook."""

from tms_integrations.sglang._releases import Features

_MANAGERS = "sglang.srt.managers"
SCHEDULER_MODULE = f"{_MANAGERS}.scheduler"
_SCHEDULER = f"{SCHEDULER_MODULE}:Scheduler"
_PIPELINE = f"{_MANAGERS}.scheduler_pp_mixin:SchedulerPPMixin"
_PARTS = f"{_MANAGERS}.scheduler_components"
_CHECKPOINTS = f"{_PARTS}.checkpoint_manager:SchedulerCheckpointManager"

ADAPTER = {"sglang.srt.utils.torch_memory_saver_adapter:TorchMemorySaverAdapter.create": "create"}

# Patched when the plugin loads, which is before the server's arguments are known.
AT_LOAD = ADAPTER | {
    f"{_MANAGERS}.communicator:FanOutCommunicator.queueing_call": "control_call",
    "sglang.srt.server_args:ServerArgs.check_server_args": "before_launch",
}


def when_enabled(features: Features) -> dict[str, str]:
    """What is patched when SGLang asks for an adapter with the memory saver on."""
    updater = f"{_MANAGERS}.{features.updater_class}"
    always = {
        f"{_SCHEDULER}.init_request_dispatcher": "started",
        f"{_SCHEDULER}.get_internal_state": "internal_state",
        f"{_SCHEDULER}.set_internal_state": "commands.run",
        f"{_SCHEDULER}.run_batch": "run_batch",
        f"{updater}.resume_memory_occupation": "resume",
        f"{updater}.update_weights_from_tensor": "updates.load_tensors",
        f"{updater}.update_weights_from_distributed": "updates.load",
        f"{updater}.update_weights_from_disk": "updates.replace_from_disk",
        f"{updater}.update_weights_from_ipc": "updates.replace",
        f"{updater}.check_weights": "updates.check_weights",
    }
    with_sessions = {
        f"{updater}.begin_weight_update": "updates.begin",
        f"{updater}.end_weight_update": "updates.end",
    }
    without_sessions = {
        "sglang.srt.model_executor.model_runner:ModelRunner.load_model": "model_loading",
    }
    with_safe_control = {
        f"{updater}.release_memory_occupation": "release",
        f"{updater}.plugin_weight_update": "updates.load",
        f"{_CHECKPOINTS}.__init__": "checkpoints_started",
        f"{_SCHEDULER}.send_control_output": "send_reply",
        f"{_SCHEDULER}._process_input_request": "ranks.hold_request",
        f"{_PIPELINE}._pp_ingest_requests": "ranks.ingest",
        f"{_PIPELINE}._pp_finish_flush": "ranks.run_held_requests",
    }
    without_safe_control = {f"{updater}.release_memory_occupation": "guarded_release"}
    return (
        always
        | (with_sessions if features.has_sessions else without_sessions)
        | (with_safe_control if features.has_safe_control else without_safe_control)
    )


# The rest is patched only with TMS_IDLE_SLEEP.
IDLE_FRONT_END = {
    f"{_MANAGERS}.tokenizer_manager:TokenizerManager._handle_abort_finish_reason": "aborted"
}


def idle_launch(features: Features) -> dict[str, str]:
    return {f"sglang.srt.server_args:ServerArgs.{features.resolver}": "resolve"}


def idle_scheduler(features: Features) -> dict[str, str]:
    updater = f"{_MANAGERS}.{features.updater_class}"
    return {
        f"{_SCHEDULER}.__init__": "constructing",
        "sglang.srt.distributed.parallel_state:init_world_group": "ranks_have_met",
        f"{_SCHEDULER}.init_request_dispatcher": "started",
        f"{_SCHEDULER}.set_internal_state": "step",
        f"{_MANAGERS}.{features.receiver_class}.recv_requests": "receive",
        f"{updater}.release_memory_occupation": "release",
        f"{updater}.resume_memory_occupation": "resume",
        f"{updater}.init_weights_update_group": "join",
    }


def for_idling(features: Features) -> list[str]:
    """A release that lacks any of these cannot idle."""
    return [*IDLE_FRONT_END, *idle_launch(features), *idle_scheduler(features)]
