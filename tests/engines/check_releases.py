"""Checks the plugins' patch targets and the clients' routes against the engines' own source.

    python -m tests.engines.check_releases FOLDER [--all] [--installed ENGINES] [sglang] [vllm]

It checks the oldest and the newest supported release, or with `--all` each that pip can find. It
fetches their wheels with pip, keeps their Python files in FOLDER, and imports no engine.
"""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from tms_integrations._engines.plugin.patching import missing_targets
from tms_integrations._engines.plugin.support import release_of

ENGINES = ("sglang", "vllm")
_ROUTE = re.compile(r"""^\s*@[\w.]+\(\s*["'](/[^"']*)["']""", re.MULTILINE)


def _pip(*arguments):
    # Only the source is read, so it does not matter which Python a release asks for.
    command = [sys.executable, "-m", "pip", *arguments, "--ignore-requires-python"]
    audible = os.environ | {"PIP_QUIET": "0"}  # A quiet pip lists no versions.
    return subprocess.check_output([*command, "--only-binary=:all:"], text=True, env=audible)


def supported_versions(engine):
    support = importlib.import_module(f"tms_integrations.{engine}")._SUPPORT
    listed = json.loads(_pip("index", "versions", "--json", engine))["versions"]
    return sorted((one for one in listed if support.covers(release_of(one))), key=Version)


def source_of(engine, version, folder, installed=None):
    """The folder that holds this release's package."""
    if installed is not None:
        copies = metadata.distributions(name=engine, path=[str(installed / engine)])
        if any(copy.version == version for copy in copies):
            return installed / engine
    site = folder / f"{engine}-{version}"
    if not site.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _pip("download", "--quiet", "--no-deps", "--dest", scratch, f"{engine}=={version}")
            (wheel,) = Path(scratch).glob("*.whl")
            with zipfile.ZipFile(wheel) as archive:
                names = [name for name in archive.namelist() if name.endswith(".py")]
                archive.extractall(Path(scratch, "site"), names)
            Path(scratch, "site").rename(site)
    return site


def missing(engine, version, site):
    """The targets and routes that the source in `site` lacks."""
    package = importlib.import_module(f"tms_integrations.{engine}")
    routes = importlib.import_module(f"tms_integrations.{engine}._releases").routes
    release = release_of(version)
    files = (site / engine).glob("**/entrypoints/**/*.py")
    served = {route for file in files for route in _ROUTE.findall(file.read_text(encoding="utf-8"))}
    lacking = [route for route in routes(release) if route not in served]
    support = package._SUPPORT
    targets = [*support.targets(release), *support.feature_targets(release)]
    return missing_targets(targets, site) + lacking


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the sources are kept")
    parser.add_argument("engines", nargs="*", help="by default, both")
    parser.add_argument("--all", action="store_true", help="check every supported release")
    parser.add_argument("--installed", type=Path, help="the folder that install.sh has filled")
    args = parser.parse_intermixed_args()
    if not set(args.engines) <= set(ENGINES):
        parser.error(f"the engines are {' and '.join(ENGINES)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    failed = False
    for engine in args.engines or ENGINES:
        versions = supported_versions(engine)
        if not versions:
            return f"pip finds no supported release of {engine}"
        for version in versions if args.all else dict.fromkeys([versions[0], versions[-1]]):
            site = source_of(engine, version, args.folder, args.installed)
            lacking = missing(engine, version, site)
            print(engine, version, f"lacks {', '.join(lacking)}" if lacking else "fits", flush=True)
            failed |= bool(lacking)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
