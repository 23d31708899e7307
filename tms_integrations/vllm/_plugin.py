"""Patches vLLM, and decides in each worker whether our core serves it."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

from tms_integrations import settings
from tms_integrations._engines.plugin import idle, patching
from tms_integrations._engines.plugin.support import Support, switched_off
from tms_integrations.vllm import _arguments, _core, _targets
from tms_integrations.vllm._executor import ExecutorHooks
from tms_integrations.vllm._idle.launch import LaunchHooks
from tms_integrations.vllm._releases import Features
from tms_integrations.vllm._server import ServerHooks

# vLLM gives handlers only to loggers under its own name.
logger = logging.getLogger("vllm.tms_integrations")


@functools.cache
def register(support: Support) -> None:
    # An exception here would stop vLLM, even for someone who never uses sleep mode.
    try:
        _arguments.install()
        _send_settings_to_ray_actors()
        if switched_off():
            return
        if support.version_error():
            # This hook only logs, so that those who never use sleep mode see no warning.
            patching.apply(_targets.WORKER_START, _Hooks(support))
        elif reason := support.target_error():
            logger.warning("%s", support.plugin_is_off(reason))
        else:
            hooks = _Hooks(support)
            patching.apply(_targets.at_load(hooks.features), hooks)
            hooks.idles = idle.is_on() and _patch_for_idling(support, hooks.features)
    except (ImportError, AttributeError) as error:
        reason = support.version_error() or support.does_not_fit(error)
        logger.warning("%s", support.plugin_is_off(reason))


def _patch_for_idling(support: Support, features: Features) -> bool:
    if missing := patching.missing_targets(_targets.for_idling(features)):
        reason = support.does_not_fit(f"it has no {', '.join(missing)}")
        logger.warning("%s has no effect, because %s", settings.IDLE_SLEEP.variable, reason)
        return False
    patching.apply(_targets.IDLE, LaunchHooks(_in_effect, features, logger))
    return True


def _send_settings_to_ray_actors() -> None:
    """An actor gets the cluster's environment, and only those variables that vLLM copies."""
    with contextlib.suppress(ImportError, AttributeError):  # The plugin itself can do without.
        from vllm.ray import ray_env

        ray_env.DEFAULT_ENV_VAR_PREFIXES.add("TMS_")


class _Hooks:
    def __init__(self, support: Support) -> None:
        self._support = support
        self.features = Features(support.installed_release())
        self.idles = False
        self.executor = ExecutorHooks(_in_effect)
        self.server = ServerHooks(_in_effect, logger)

    def collective_rpc(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        in_step = functools.partial(self.executor.collective_rpc, original)
        return _core.collective_rpc(in_step, *args, **kwargs)

    def init_device(self, original: Callable[..., Any], wrapper: Any) -> Any:
        """The worker exists by now, whatever its class, and has allocated nothing."""
        if _in_effect(wrapper.vllm_config.model_config):
            reason = self._support.version_error() or self._install(wrapper)
            if reason:
                logger.warning("%s", self._support.plugin_is_off(reason))
        return original(wrapper)

    def _install(self, wrapper: Any) -> str | None:
        try:
            from tms_integrations.vllm import _worker

            return _worker.install(
                wrapper, self._support.title(), self.features, logger, idles=self.idles
            )
        except (ImportError, AttributeError) as error:
            return self._support.does_not_fit(error)


def _in_effect(options: Any) -> bool:
    """Whether our core serves an engine with this model config, or these parsed arguments."""
    from vllm.platforms import current_platform

    return bool(
        getattr(options, "enable_sleep_mode", False)
        # Another backend may rely on the insides of vLLM's allocator.
        and getattr(options, "sleep_mode_backend", "cumem") == "cumem"
        and current_platform.is_cuda()
        and settings.PLUGIN.get()
    )
