"""The SGLang plugin: `--enable-memory-saver` runs on our core once this package is installed."""

from tms_integrations._engines.plugin.support import EngineStatus, Support
from tms_integrations.sglang import _releases, _targets

__all__ = ["DISCARD_PARAMETERS", "register", "status"]

DISCARD_PARAMETERS = "discard_parameters"
"""Send this tag beside "weights" in a release to leave the parameters out of the backup."""

_SUPPORT = Support(
    name="SGLang",
    distribution="sglang",
    oldest=_releases.OLDEST,
    newest=_releases.NEWEST,
    groups=("sglang.srt.plugins",),
    allow_list="SGLANG_PLUGINS",
    empty_allow_list_allows_all=True,
    targets=lambda release: (
        *_targets.AT_LOAD,
        *_targets.when_enabled(_releases.features(release)),
    ),
    fallback="its own memory saver",
    feature_targets=lambda release: _targets.for_idling(_releases.features(release)),
)


def register() -> None:
    """The entry point, which SGLang calls in each of its processes."""
    from tms_integrations.sglang import _plugin

    _plugin.register(_SUPPORT)


def status() -> EngineStatus:
    """Whether the plugin will take effect here. Does not import SGLang."""
    return _SUPPORT.status()
