"""Puts our adapter in the place of SGLang's, or says why not.

Plugins load before the server's arguments are known. So only two light modules are hooked at
first, and the rest follows when an adapter is asked for with the memory saver on.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

from tms_integrations import __version__, settings
from tms_integrations._engines.plugin.support import Support
from tms_integrations.sglang import _failures

_CREATE = "sglang.srt.utils.torch_memory_saver_adapter.TorchMemorySaverAdapter.create"
_CONTROL_CALL = "sglang.srt.managers.communicator.FanOutCommunicator.queueing_call"

logger = logging.getLogger("tms_integrations.sglang")


def register(support: Support) -> None:
    import pkgutil

    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    try:
        for target in (_CREATE, _CONTROL_CALL):
            pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        _log_plugin_off(_missing_target(support, error))
        return

    def create(original: Callable[..., Any], enable: bool) -> Any:
        return (enable and _our_adapter(support)) or original(enable)

    HookRegistry.register(_CREATE, create, HookType.AROUND)
    HookRegistry.register(_CONTROL_CALL, _failures.raise_from_replies, HookType.AROUND)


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
    if version_error := support.version_error(_version(support)):
        _log_plugin_off(version_error)
        return None
    try:
        from tms_integrations.sglang import _adapter, _scheduler

        adapter = _adapter.Adapter(f"SGLang {_version(support)}", logger)
        _scheduler.install(adapter, logger)
    except (ImportError, AttributeError) as error:
        _log_plugin_off(_missing_target(support, error))
        return None
    return adapter


def _version(support: Support) -> str:
    return support.installed_version() or "of an unknown version"


def _missing_target(support: Support, error: Exception) -> str:
    return f"tms-integrations {__version__} does not fit SGLang {_version(support)}: {error}"


def _log_plugin_off(reason: str) -> None:
    # sgl.Engine shows nothing below this level by default.
    logger.error(
        "%s. The plugin is OFF and SGLang keeps its own memory saver; set %s=0 if you mean that.",
        reason,
        settings.PLUGIN.variable,
    )
