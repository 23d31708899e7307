"""Sets SGLang's arguments up for idling, and refuses those with which it cannot idle."""

import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from tms_integrations import settings
from tms_integrations._engines.plugin import idle, patching
from tms_integrations._engines.plugin.support import Support
from tms_integrations.sglang import _ray, _releases, _targets
from tms_integrations.sglang._idle import refusals, warm_up
from tms_integrations.sglang._releases import Features

_VARIABLE = settings.IDLE_SLEEP.variable


@functools.cache
def prepare(support: Support, logger: logging.Logger) -> bool:
    """Call when the plugin loads. Returns whether the engine is to idle."""
    with suppress(ValueError):  # A time that cannot be read stops the launch in `_resolve`.
        if not idle.is_on():
            return False
    features = _releases.features(support.installed_release())
    if reason := _obstacle(support, features):
        logger.error("%s has no effect, and the engine stays awake: %s", _VARIABLE, reason)
        return False
    patching.apply(_targets.idle_launch(features), SimpleNamespace(resolve=_resolve))
    if app := _http_app():  # A further tokenizer worker has it by now.
        refusals.install(app)
    return True


def check(support: Support, logger: logging.Logger, server_args: Any) -> None:
    """Call in the launcher, once the arguments are resolved."""
    if not prepare(support, logger):
        return
    features = _releases.features(support.installed_release())
    arguments = features.arguments(server_args)
    if reason := next(_conflicts(arguments, features), None):
        raise ValueError(f"{_VARIABLE} cannot be used {reason}. Change that, or unset it.")
    if app := _http_app():
        refusals.install(app)
    warm_up.announce(app is not None and not arguments["skip_server_warmup"])


def _obstacle(support: Support, features: Features) -> str | None:
    if missing := patching.missing_targets(_targets.for_idling(features)):
        return support.does_not_fit(f"it has no {', '.join(missing)}")
    status = support.status()
    return None if status.takes_effect else status.reason


def _resolve(original: Callable[[Any], None], server_args: Any) -> None:
    settings.IDLE_SLEEP.get()
    if not getattr(server_args, "_resolution_finished", False):
        server_args.enable_memory_saver = server_args.enable_weights_cpu_backup = True
    os.environ.setdefault("SGLANG_MEMORY_SAVER_CUDA_GRAPH", "1")
    original(server_args)


def _http_app() -> Any:
    """None in the process of an `sgl.Engine`."""
    return getattr(sys.modules.get("sglang.srt.entrypoints.http_server"), "app", None)


def _conflicts(arguments: Mapping[str, Any], features: Features) -> Iterator[str]:
    from sglang.srt.environ import envs

    if not (arguments["enable_memory_saver"] and arguments["enable_weights_cpu_backup"]):
        yield (
            "with a ServerArgs that was made before SGLang loaded its plugins, unless it has "
            "enable_memory_saver and enable_weights_cpu_backup"
        )
    if arguments["enable_dp_attention"] or arguments["elastic_ep_backend"]:
        yield "with attention data parallelism or elastic experts, whose ranks have several queues"
    if arguments["disaggregation_mode"] != "null" or arguments["language_only"]:
        yield "with disaggregation, because other servers write to this one's memory"
    if arguments["nnodes"] > 1 or _ray.actor_class():
        yield "with Ray or with --nnodes above 1, because engines take turns only on one machine"
    if arguments.get("weight_cache_mode", "off") != "off":
        yield "with --weight-cache-mode, because the weights then belong to another process"
    if not features.has_safe_control:
        if arguments["pp_size"] > 1:
            yield "with --pp-size above 1 before SGLang 1.0, because the stages cannot agree"
        if features.has_rust_front_end and envs.SGLANG_RUST_SERVER.get():
            yield "with SGLANG_RUST_SERVER before SGLang 1.0, because it cannot refuse a request"
