"""Everything that the plugin patches in SGLang, with the name of each hook."""

_MANAGERS = "sglang.srt.managers"
_SCHEDULER = f"{_MANAGERS}.scheduler:Scheduler"
_PIPELINE = f"{_MANAGERS}.scheduler_pp_mixin:SchedulerPPMixin"
_COMPONENTS = f"{_MANAGERS}.scheduler_components"
_UPDATER = f"{_COMPONENTS}.weight_updater:SchedulerWeightUpdaterManager"

ADAPTER = {"sglang.srt.utils.torch_memory_saver_adapter:TorchMemorySaverAdapter.create": "create"}

# Patched when the plugin loads, which is before the server's arguments are known.
AT_LOAD = ADAPTER | {f"{_MANAGERS}.communicator:FanOutCommunicator.queueing_call": "control_call"}

# Patched when SGLang asks for an adapter with the memory saver on.
WHEN_ENABLED = {
    f"{_UPDATER}.__post_init__": "started",
    f"{_UPDATER}.release_memory_occupation": "release",
    f"{_UPDATER}.resume_memory_occupation": "resume",
    f"{_UPDATER}.begin_weight_update": "updates.begin",
    f"{_UPDATER}.update_weights_from_tensor": "updates.load_tensors",
    f"{_UPDATER}.update_weights_from_distributed": "updates.load",
    f"{_UPDATER}.plugin_weight_update": "updates.load",
    f"{_UPDATER}.end_weight_update": "updates.end",
    f"{_UPDATER}.update_weights_from_disk": "updates.replace_from_disk",
    f"{_UPDATER}.update_weights_from_ipc": "updates.replace",
    f"{_COMPONENTS}.checkpoint_manager:SchedulerCheckpointManager.__init__": "checkpoints_started",
    f"{_SCHEDULER}.get_internal_state": "internal_state",
    f"{_SCHEDULER}.set_internal_state": "updates.command",
    f"{_SCHEDULER}.send_control_output": "send_reply",
    f"{_SCHEDULER}.run_batch": "run_batch",
    f"{_SCHEDULER}._process_input_request": "ranks.hold_request",
    f"{_PIPELINE}._pp_ingest_requests": "ranks.ingest",
    f"{_PIPELINE}._pp_finish_flush": "ranks.run_held_requests",
}
