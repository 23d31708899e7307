"""Decides whether a plugin takes effect with the installed engine, and says why not."""

import os
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

from packaging.version import InvalidVersion, Version

from tms_integrations import __version__, settings
from tms_integrations._engines.plugin import patching

ENTRY_POINT = "tms_integrations"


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
    oldest: tuple[int, int]
    newest: tuple[int, int]
    groups: tuple[str, ...]
    allow_list: str
    empty_allow_list_allows_all: bool
    targets: tuple[str, ...]  # everything that the plugin patches
    fallback: str  # what the engine keeps when the plugin is off

    @property
    def releases(self) -> str:
        ends = dict.fromkeys(f"{major}.{minor}.x" for major, minor in (self.oldest, self.newest))
        return " to ".join(ends)

    def installed_version(self) -> str | None:
        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return None

    def title(self) -> str:
        return f"{self.name} {self.installed_version() or 'of an unknown version'}"

    def version_error(self) -> str | None:
        """Why the plugin cannot serve the installed release, or None if it can."""
        with suppress(InvalidVersion):
            if self.oldest <= Version(self.installed_version() or "").release[:2] <= self.newest:
                return None
        return (
            f"tms-integrations {__version__} supports {self.name} {self.releases}, "
            f"and this is {self.title()}"
        )

    def target_error(self) -> str | None:
        """Which patch targets the installed engine lacks, or None if it has them all."""
        missing = patching.missing_targets(self.targets)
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
