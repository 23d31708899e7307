"""Everything in which SGLang's releases differ, for the plugin and for the client."""

import dataclasses
import operator
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from tms_integrations._engines.plugin.support import Release

OLDEST = (0, 5, 12)
NEWEST = (1, 0)


def _unwrap_images(request: Any) -> None:
    pkgutil.resolve_name("sglang.srt.managers.mm_utils:unwrap_shm_features")(request)


def _discard_images(request: Any) -> None:
    pkgutil.resolve_name("sglang.srt.managers.mm_utils:discard_shm_features")(request)
    for item in getattr(request.mm_inputs, "mm_items", ()):
        item.release_transport_proxies()


_unpickle = operator.methodcaller("unwrap_pickle_fields")


@dataclasses.dataclass(frozen=True)
class Features:
    """The defaults describe the oldest release."""

    # The class that handles releases and updates, and how to get it from the scheduler.
    updater_class: str = "scheduler_update_weights_mixin:SchedulerUpdateWeightsMixin"
    updater: Callable[[Any], Any] = lambda scheduler: scheduler
    dp_rank: Callable[[Any], int | None] = lambda scheduler: scheduler.dp_rank
    graph_pool_module: str = "sglang.srt.model_executor.cuda_graph_runner"
    # What the reply to set_internal_state has to hold, beside its flag.
    command_reply: Mapping[str, Any] = dataclasses.field(
        default_factory=lambda: {"server_args": {}}
    )
    # For each operation, the fields that keep a push out of the draft model.
    target_only: Mapping[str, Mapping[str, Any]] = dataclasses.field(
        default_factory=lambda: {"update_weights_from_tensor": {"disable_draft_model": True}}
    )
    has_version_method: bool = False  # the tokenizer manager's update_weight_version
    has_ready_route: bool = False
    # An update lies between begin_weight_update and end_weight_update, which know the drafts.
    has_sessions: bool = False
    # A release can be refused, a tag can be released or resumed twice, and the stages of a
    # pipeline can meet. Without this, the first two end the scheduler.
    has_safe_control: bool = False

    # The rest is for idling.
    resolver: str = "__post_init__"  # the method of ServerArgs that derives arguments from others
    arguments: Callable[[Any], Mapping[str, Any]] = vars  # from a resolved ServerArgs
    receiver_class: str = "scheduler:Scheduler"  # It reads the requests from the front end.
    channels: Callable[[Any], Any] = lambda scheduler: scheduler  # It has the sockets.
    publish_load: Callable[[Any], object] = lambda _: None
    has_rust_front_end: bool = False
    # What a scheduler can still have to do when it calls itself fully idle.
    has_other_work: Callable[[Any], bool] = lambda _: False
    # The steps that free the shared memory of a request's images, if it will not be served.
    drop_images: tuple[Callable[[Any], object], ...] = (_unwrap_images,)


_SESSION_CALLS = (
    "begin_weight_update",
    "update_weights_from_tensor",
    "update_weights_from_distributed",
)
_CHANGES: dict[Release, dict[str, Any]] = {
    (0, 5, 13): {
        "updater_class": "scheduler_components.weight_updater:SchedulerWeightUpdaterManager",
        "updater": lambda scheduler: scheduler.weight_updater,
        "dp_rank": lambda scheduler: scheduler.ps.dp_rank,
        "receiver_class": "scheduler_components.request_receiver:SchedulerRequestReceiver",
        "channels": lambda scheduler: scheduler.ipc_channels,
        "publish_load": lambda scheduler: scheduler.publish_load_snapshot(force=True),
    },
    (0, 5, 14): {"graph_pool_module": "sglang.srt.model_executor.runner_utils.pool"},
    (0, 5, 15): {"drop_images": (_unpickle, _unwrap_images)},
    (0, 5, 16): {"command_reply": {}},
    (0, 5, 17): {"has_rust_front_end": True},
    (0, 5, 19): {
        "has_version_method": True,
        "resolver": "resolve_once",
        "arguments": lambda arguments: arguments.resolved_dict(),
        "drop_images": (_unpickle, _discard_images),
    },
    (0, 5, 20): {"has_ready_route": True},
    (0, 5, 21): {
        "dp_rank": lambda _: (
            pkgutil.resolve_name("sglang.srt.runtime_context:get_parallel")().dp_rank
        ),
        "target_only": {name: {"selector": "target"} for name in _SESSION_CALLS},
        "has_sessions": True,
    },
    (1, 0): {
        "has_safe_control": True,
        "has_other_work": lambda scheduler: (
            scheduler.pause_state.holds_inputs() or scheduler.deferred_responses.has_pending()
        ),
    },
}


def features(release: Release) -> Features:
    found = Features()
    for first, changes in _CHANGES.items():
        if release >= first:
            found = dataclasses.replace(found, **changes)
    return found


def routes(release: Release) -> list[str]:
    """Every path that the client may call on a server of this release."""
    found = features(release)
    names = [
        *("model_info", "server_info", "generate", "flush_cache", "set_internal_state"),
        *("pause_generation", "continue_generation"),
        *("release_memory_occupation", "resume_memory_occupation"),
        *("update_weights_from_tensor", "update_weights_from_disk", "update_weight_version"),
        *("init_weights_update_group", "destroy_weights_update_group"),
        "update_weights_from_distributed",
        *(["ready"] if found.has_ready_route else []),
        *(["begin_weight_update", "end_weight_update"] if found.has_sessions else []),
    ]
    return [f"/{name}" for name in names]
