"""The vLLM plugin: sleep mode runs on our core once this package is installed."""

from tms_integrations._engines.plugin.support import EngineStatus, Support
from tms_integrations.vllm import _releases, _targets

__all__ = ["register", "register_early", "status"]

_SUPPORT = Support(
    name="vLLM",
    distribution="vllm",
    oldest=_releases.OLDEST,
    newest=_releases.NEWEST,
    groups=("vllm.general_plugins", "vllm.platform_plugins"),
    allow_list="VLLM_PLUGINS",
    empty_allow_list_allows_all=False,
    targets=_targets.of,
    fallback="its own allocator",
    feature_targets=_targets.of_features,
)


def register() -> None:
    """The general entry point, which vLLM calls in each of its processes."""
    from tms_integrations.vllm import _plugin

    _plugin.register(_SUPPORT)


def register_early() -> None:
    """The platform entry point. It offers no platform, and is the only one that vLLM calls
    before it checks the keywords of `LLM(...)`."""
    from tms_integrations.vllm import _arguments

    _arguments.install_when_defined()


def status() -> EngineStatus:
    """Whether the plugin will take effect here. Does not import vLLM."""
    return _SUPPORT.status()
