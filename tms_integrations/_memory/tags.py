"""Which tags exist, and which are paused."""

from collections.abc import Iterable

from tms_integrations import settings
from tms_integrations._base import arguments, sites
from tms_integrations._base.log import logger
from tms_integrations._base.units import format_bytes
from tms_integrations._native import registry
from tms_integrations.errors import PausedMemoryError

_pause_sites: dict[str, str] = {}
_reported_unknown: set[str] = set()


def quoted(tags: Iterable[str]) -> str:
    return ", ".join(map(repr, tags))


def declare(*tags: str) -> None:
    """Make tags known before anything is allocated under them."""
    settings.warn_of_likely_mistakes()
    for tag in tags:
        registry.tag_id(arguments.tag(tag))


def select(tag: str | None = None) -> list[str]:
    """The tags that a caller's argument stands for. An unknown one gets a warning, once."""
    registry.require_owner()
    if settings.INIT_ENABLE.get():
        declare("default")
    known = registry.tag_names()
    if tag is None:
        return known
    tag = arguments.tag(tag)
    if tag in known:
        return [tag]
    if tag not in _reported_unknown:
        _reported_unknown.add(tag)
        message = "nothing was done, because no region has the tag %r. Known tags: %s"
        logger.warning(message, tag, quoted(known) or "none")
    return []


def is_paused(tag: str) -> bool:
    """Whether the tag is paused or being paused. False for a tag that does not exist."""
    return any_paused() and tag in registry.tag_names() and bool(registry.paused_flag(tag))


def any_paused() -> bool:
    return b"\1" in registry.paused_flags().raw


def size_bytes(tag: str) -> int:
    """What is allocated under a tag, paused or not. Never waits for a transfer."""
    return int(registry.tag_bytes(tag).size_bytes)


def record_pause_site(tags: Iterable[str]) -> None:
    _pause_sites.update(dict.fromkeys(tags, sites.caller()))


def pause_site(tag: str) -> str:
    """The "file:line" of the user's code that last paused the tag."""
    return _pause_sites.get(tag, sites.UNKNOWN)


def require_active(tag: str, action: str) -> None:
    """Raise PausedMemoryError, saying "cannot <action>", if the tag is paused."""
    if registry.paused_flag(tag):
        size = format_bytes(size_bytes(tag))
        raise PausedMemoryError(
            f"cannot {action}: tag {tag!r} ({size}) was paused at {pause_site(tag)}. "
            f"Call resume({tag!r}) first"
        )
