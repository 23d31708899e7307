"""Decides whether a plugin takes effect with the installed engine, and says why not."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

from packaging.version import InvalidVersion, Version

from tms_integrations import __version__, settings
from tms_integrations._engines.plugin import patching

ENTRY_POINT = "tms_integrations"

Release = tuple[int, ...]  # such as (0, 5, 12)


def release_of(version: str | None) -> Release | None:
    """The numbers of a version, without suffixes such as "rc1". None if it is no version."""
    try:
        parsed = Version(version or "")
    except InvalidVersion:
        return None
    return parsed.major, parsed.minor, parsed.micro


@dataclass(frozen=True)
class EngineStatus:
    """Whether the engine will run on our core. `installed_version` is None without the engine."""

    installed_version: str | None
    takes_effect: bool
    reason: str
    remedy: str | None = None


@dataclass(frozen=True)
class Support:
    """The releases of one engine that a plugin supports, and how that engine finds plugins."""

    name: str
    distribution: str
    oldest: Release
    newest: tuple[int, int]  # with all its patch releases
    groups: tuple[str, ...]
    allow_list: str
    empty_allow_list_allows_all: bool
    targets: Callable[[Release], Iterable[str]]  # everything that the plugin patches in a release
    fallback: str  # what the engine keeps when the plugin is off
    # A release that lacks one of these loses only a feature, and not the whole plugin.
    feature_targets: Callable[[Release], Iterable[str]] = lambda _: ()

    @property
    def releases(self) -> str:
        oldest, newest = (".".join(map(str, end)) for end in (self.oldest, self.newest))
        return f"{oldest} to {newest}.x"

    def covers(self, release: Release | None) -> bool:
        return release is not None and self.oldest <= release and release[:2] <= self.newest

    def installed_version(self) -> str | None:
        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return None

    def installed_release(self) -> Release:
        """The installed release, or the newest supported one if its version cannot be read."""
        return release_of(self.installed_version()) or self.newest

    def title(self) -> str:
        return f"{self.name} {self.installed_version() or 'of an unknown version'}"

    def version_error(self) -> str | None:
        """Why the plugin cannot serve the installed release, or None if it can."""
        if self.covers(release_of(self.installed_version())):
            return None
        return (
            f"tms-integrations {__version__} supports {self.name} {self.releases}, "
            f"and this is {self.title()}"
        )

    def target_error(self) -> str | None:
        """Which patch targets the installed engine lacks, or None if it has them all."""
        missing = patching.missing_targets(self.targets(self.installed_release()))
        return self.does_not_fit(f"it has no {', '.join(missing)}") if missing else None

    def does_not_fit(self, cause: object) -> str:
        return f"tms-integrations {__version__} does not fit {self.title()}: {cause}"

    def plugin_is_off(self, reason: str) -> str:
        return (
            f"{reason}. The plugin is OFF and {self.name} keeps {self.fallback}; "
            f"set {settings.PLUGIN.variable}=0 if you mean that."
        )

    def status(self) -> EngineStatus:
        """Judge from package metadata and the environment, without importing the engine."""
        version = self.installed_version()
        if version is None:
            return EngineStatus(None, False, f"{self.name} is not installed")
        obstacle = self._obstacle()
        if obstacle is None:
            return EngineStatus(version, True, f"{self.name} {version} will run on our core")
        return EngineStatus(version, False, *obstacle)

    def _obstacle(self) -> tuple[str, str] | None:
        switch = settings.PLUGIN.variable
        try:
            if not settings.PLUGIN.get():
                return f"{switch} turns the plugin off", f"Unset {switch}."
        except ValueError as error:
            return str(error), f"Set {switch} to 1 or 0, or unset it."
        if reason := self.version_error() or self.target_error():
            return (
                reason,
                f"Install {self.name} {self.releases}, or a newer tms-integrations.",
            )
        if not all(metadata.entry_points(group=group, name=ENTRY_POINT) for group in self.groups):
            return (
                f"{self.name} cannot find the plugin's entry point",
                f"Install tms-integrations with pip, into the environment that holds {self.name}.",
            )
        if not self._allowed():
            return (
                f"{self.allow_list} leaves the plugin out",
                f"Add {ENTRY_POINT} to {self.allow_list}, or unset it.",
            )
        if not _torch_has_cuda():
            return "this build of torch has no CUDA support", "Install a CUDA build of torch."
        return None

    def _allowed(self) -> bool:
        listed = os.environ.get(self.allow_list)
        if listed is None or (not listed and self.empty_allow_list_allows_all):
            return True
        return ENTRY_POINT in (name.strip() for name in listed.split(","))


def switched_off() -> bool:
    """A value that cannot be read counts as on, so that it stops the launch where it matters."""
    with suppress(ValueError):
        return not settings.PLUGIN.get()
    return False


def _torch_has_cuda() -> bool:
    import torch

    return torch.version.cuda is not None
