"""Puts our adapter in the place of SGLang's, or says why not."""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

from tms_integrations import settings
from tms_integrations._engines.plugin import patching
from tms_integrations._engines.plugin.support import Support, switched_off
from tms_integrations.sglang import _failures, _ray, _releases, _targets
from tms_integrations.sglang._idle import launch

logger = logging.getLogger("tms_integrations.sglang")


def register(support: Support) -> None:
    if switched_off():
        return
    hooks = _Hooks(support)
    try:
        if support.version_error():
            # This hook only logs, so that those who never use the memory saver see no error.
            patching.apply(_targets.ADAPTER, hooks)
        elif reason := support.target_error():
            _log_plugin_off(support, reason)
        else:
            patching.apply(_targets.AT_LOAD, hooks)
            if launch.prepare(support, logger) and _targets.SCHEDULER_MODULE in sys.modules:
                _our_adapter(support)  # An idling engine needs its hooks before it loads its model.
    except (ImportError, AttributeError) as error:
        _log_plugin_off(support, support.does_not_fit(error))


class _Hooks:
    control_call = staticmethod(_failures.raise_from_replies)

    def __init__(self, support: Support) -> None:
        self._support = support

    def create(self, original: Callable[..., Any], enable: bool) -> Any:
        return (enable and _our_adapter(self._support)) or original(enable)

    def before_launch(self, original: Callable[..., Any], arguments: Any) -> Any:
        launch.check(self._support, logger, arguments)
        if (actor_class := _ray.actor_class()) and arguments.enable_memory_saver:
            _ray.load_plugins_in(actor_class)
        return original(arguments)


@functools.cache
def _our_adapter(support: Support) -> Any:
    """The process's one adapter, or None to leave SGLang's own.

    The launcher decides on LD_PRELOAD by this answer, so it must be the same in every process.
    """
    import torch

    if not settings.PLUGIN.get():
        return None
    if torch.version.cuda is None or not torch.cuda.is_available():
        logger.info("tms-integrations needs CUDA, so SGLang keeps its own memory saver")
        return None
    if reason := support.version_error():
        _log_plugin_off(support, reason)
        return None
    try:
        from tms_integrations.sglang import _adapter, _scheduler

        features = _releases.features(support.installed_release())
        adapter = _adapter.Adapter(support.title(), features, logger)
        hooks = _scheduler.Hooks(adapter, features, logger)
        patching.apply(_targets.when_enabled(features), hooks)
        if launch.prepare(support, logger):
            from tms_integrations.sglang._idle.ranks import IdleHooks

            idle_hooks = IdleHooks(adapter, hooks, features, logger)
            patching.apply(_targets.idle_scheduler(features), idle_hooks)
    except (ImportError, AttributeError) as error:
        _log_plugin_off(support, support.does_not_fit(error))
        return None
    return adapter


def _log_plugin_off(support: Support, reason: str) -> None:
    # sgl.Engine shows nothing below this level by default.
    logger.error("%s", support.plugin_is_off(reason))
