"""Gives the plugin and its settings to the schedulers of `--use-ray`.

Those are actors, which load no plugins, and which have the cluster's environment rather than the
launcher's.
"""

import os
import sys
from typing import Any

_SGLANG_VARIABLES = ("SGLANG_PLUGINS", "SGLANG_MEMORY_SAVER_CUDA_GRAPH")


def actor_class() -> Any:
    """None without Ray, since only a launch with Ray imports this module of SGLang."""
    return getattr(sys.modules.get("sglang.srt.ray.scheduler_actor"), "SchedulerActor", None)


def load_plugins_in(actor_class: Any) -> None:
    """SGLang makes each scheduler with `actor_class.options(...).remote(...)`."""
    import ray

    # Ray sends this class to its workers by value, so it must not refer to this module.
    class SchedulerActor(actor_class.__ray_actor_class__):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            from sglang.srt.plugins import load_plugins

            load_plugins()
            super().__init__(*args, **kwargs)

    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("TMS_") or name in _SGLANG_VARIABLES
    }
    actor_class.options = ray.remote(runtime_env={"env_vars": variables})(SchedulerActor).options
