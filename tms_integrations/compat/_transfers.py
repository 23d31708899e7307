"""Pause and resume with upstream's defaults. Importing this imports no torch."""

import os
from pathlib import Path
from typing import Any

from tms_integrations import settings
from tms_integrations._native.transfers import Options
from tms_integrations.compat import _backends

# Options that the program has set through upstream's API. They go with that API's calls alone, so
# that an engine in the same process keeps its own.
chosen: dict[str, Any] = {}


def retains() -> bool:
    return bool(chosen.get("retain", settings.RETAIN.get(default=False)))


def set_folder(path: str | os.PathLike[str]) -> None:
    if not os.fspath(path):
        raise ValueError("The disk backup folder cannot be an empty path.")
    folder = Path(path).expanduser().absolute()
    folder.mkdir(parents=True, exist_ok=True)
    chosen["folder"] = folder


def _options(tags: list[str]) -> Options:
    """Backups are not packed by default, because only unpacked ones allow zero-copy views."""
    upstream = Options.from_settings()._replace(
        retain=retains(),
        pack=settings.PACK.get(default=False),
        pin=settings.PIN.get(default=_backends.all_pinned(tags)),
    )
    return upstream._replace(**chosen)


def pause(tag: str | None) -> None:
    from tms_integrations import _memory
    from tms_integrations._guards import paused_ops

    paused_ops.apply_setting()
    tags = _memory.select(tag or None)
    _memory.pause(dict.fromkeys(tags), options=_options(tags))


def resume(tag: str | None) -> None:
    from tms_integrations import _memory

    tags = _memory.select(tag or None)
    _memory.resume(tags, options=_options(tags))
