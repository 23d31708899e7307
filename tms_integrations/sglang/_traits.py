"""Reads what an engine can do from its /server_info."""

from collections.abc import Mapping
from typing import Any

from tms_integrations._engines.client.protocol import Traits
from tms_integrations._engines.plugin.support import Release, release_of
from tms_integrations.sglang import _releases

Info = Mapping[str, Any]

_PLUGIN = "install tms-integrations beside SGLang and start it with --enable-memory-saver"


def release(info: Info) -> Release:
    """A build from source may have no version, or 0.0.0. It counts as the newest."""
    found = release_of(info.get("version"))
    return found if found and any(found) else _releases.NEWEST


def replicas(info: Info) -> int:
    """With attention data parallelism, the shards are the ranks of one replica."""
    return 1 if info.get("enable_dp_attention") else int(info["dp_size"])


def reports(info: Info) -> list[dict[str, Any]]:
    """The plugin's report for each rank. The list is empty if the plugin is off."""
    states = [state.get("memory_saver") for state in info["internal_states"]]
    if not all(states):
        return []
    # With attention data parallelism, every state lists the same ranks.
    return list({rank["worker"]: rank for state in states for rank in state["ranks"]}.values())


def reports_of_all_ranks(info: Info) -> list[dict[str, Any]]:
    """`reports` in the order of a bucket's handles: replica by replica.

    It is empty without the plugin, and for a busy pipeline, which reports only its first stage.
    """
    several = replicas(info) > 1
    found = sorted(reports(info), key=lambda one: (one["dp_rank"] * several, one["rank"]))
    return found if len(found) == ranks(info) else []


def gpus(info: Info) -> tuple[str, ...]:
    return tuple(one["gpu"] for one in reports_of_all_ranks(info))


def traits(info: Info) -> Traits:
    from tms_integrations.sglang import _sender  # It imports torch.

    plugin = bool(reports(info))
    unsupported = _unsupported(info)
    lora = reports(info)[0].get("lora") if plugin else None
    return Traits(
        ranks=ranks(info),
        gpus=gpus(info),
        verifies=plugin,
        keep_obstacle=None
        if info["enable_weights_cpu_backup"] or lora  # An adapter needs its base back.
        else "SGLang keeps released weights only with --enable-weights-cpu-backup",
        release_obstacle=unsupported or _release_obstacle(info, plugin),
        ipc_obstacle=unsupported or _tensor_obstacle(info, plugin),
        nccl_obstacle=unsupported or _tensor_obstacle(info, plugin) or _nccl_obstacle(info, plugin),
        disk_obstacle=unsupported,
        sender=_sender.ProbingSender if plugin else _sender.Sender,
        adapter_obstacle=unsupported or _adapter_obstacle(plugin, bool(lora)),
        max_adapter_rank=lora["max_rank"] if lora else 0,
        adapter_targets=frozenset(lora["targets"]) if lora else None,
    )


def ranks(info: Info) -> int:
    return int(info["tp_size"] * info["pp_size"]) * replicas(info)


def _unsupported(info: Info) -> str | None:
    if release(info) < _releases.OLDEST:
        oldest = ".".join(map(str, _releases.OLDEST))
        return f"Rollout needs SGLang {oldest} or later, and this is {info['version']}"
    if info["pp_size"] > 1 and not _releases.features(release(info)).has_safe_control:
        return (
            f"a pipeline of SGLang {info['version']} answers before its later stages have done "
            "what was asked: use SGLang 1.0, or tensor parallelism alone"
        )
    return None


def _release_obstacle(info: Info, plugin: bool) -> str | None:
    if not info["enable_memory_saver"]:
        return "SGLang frees no memory unless it is started with --enable-memory-saver"
    if not (plugin or _releases.features(release(info)).has_safe_control):
        return (
            f"without the plugin, a repeated release or resume ends SGLang {info['version']}: "
            "run `tms-integrations doctor` in its environment, or use SGLang 1.0"
        )
    return None


def _adapter_obstacle(plugin: bool, has_lora: bool) -> str | None:
    if not plugin:
        return f"an adapter needs the plugin, and SGLang's Python front end: {_PLUGIN}"
    if not has_lora:
        return "SGLang has LoRA off: pass --enable-lora, --max-lora-rank and --lora-target-modules"
    return None


def _tensor_obstacle(info: Info, plugin: bool) -> str | None:
    if replicas(info) > 1 and not plugin:
        return (
            f"without the plugin, SGLang takes no tensors when dp_size > 1: {_PLUGIN}, "
            "start one server for each replica, or pass transport='disk'"
        )
    return None


def _nccl_obstacle(info: Info, plugin: bool) -> str | None:
    if info["pp_size"] > 1 and not plugin:
        return (
            "without the plugin, SGLang gives all pipeline stages the same ranks in an NCCL "
            f"group: {_PLUGIN}, or pass transport='disk'"
        )
    if info.get("enable_dp_attention") and info.get("enable_dp_attention_local_control_broadcast"):
        return (
            "SGLang's ranks cannot take a broadcast together with "
            "--enable-dp-attention-local-control-broadcast: leave it out, or pass transport='disk'"
        )
    return None
