"""Patches vLLM, and decides in each worker whether our core serves it."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from tms_integrations import __version__, settings
from tms_integrations._engines.plugin.patching import wrap
from tms_integrations._engines.plugin.support import Support
from tms_integrations.vllm import _arguments

# vLLM gives handlers only to loggers under its own name.
logger = logging.getLogger("vllm.tms_integrations")


@functools.cache
def register(support: Support) -> None:
    version = support.installed_version() or "of an unknown version"
    version_error = support.version_error(version)
    # An exception here would stop vLLM, even for someone who never uses sleep mode.
    try:
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        _arguments.install()
        if version_error is None:
            from tms_integrations.vllm import _executor, _metrics

            _executor.install(_in_effect)
            _metrics.install(_in_effect)
        wrap(
            WorkerWrapperBase,
            "init_device",
            functools.partial(_init_device, version, version_error),
        )
    except (ImportError, AttributeError) as error:
        _log_plugin_off(
            version_error or f"tms-integrations {__version__} does not fit vLLM {version}: {error}"
        )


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


def _init_device(
    version: str, version_error: str | None, original: Callable[..., Any], wrapper: Any
) -> Any:
    """The worker exists by now, whatever its class, and has allocated nothing."""
    if _in_effect(wrapper.vllm_config.model_config):
        if version_error:
            _log_plugin_off(version_error)
        else:
            from tms_integrations.vllm import _worker

            if obstacle := _worker.install(wrapper.worker, f"vLLM {version}", logger):
                _log_plugin_off(obstacle)
    return original(wrapper)


def _log_plugin_off(reason: str) -> None:
    logger.warning(
        "%s. The plugin is OFF and vLLM keeps its own allocator; set %s=0 if you mean that.",
        reason,
        settings.PLUGIN.variable,
    )
