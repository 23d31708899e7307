"""Environments for the programs under test."""

import subprocess
import sys

import pytest

from benchmarks import environments
from tests.conftest import python_environment

COMMAND = [sys.executable, "-m", "tms_integrations"]
WHOLE_PROCESS = environments.WHOLE_PROCESS


def run(command, env=None, *, check=True, **options):
    result = subprocess.run(
        [str(word) for word in command],
        env=python_environment(env),
        capture_output=True,
        text=True,
        timeout=180,
        **{"stdin": subprocess.DEVNULL, **options},
    )
    if check and result.returncode:
        pytest.fail(f"exit code {result.returncode}\n{result.stdout}\n{result.stderr}", False)
    return result


def upstream_variables():
    """Skips the test if the real torch_memory_saver is not installed."""
    try:
        return environments.upstream(python_environment())
    except environments.NotInstalledError as error:
        pytest.skip(str(error))


def overlay_variables(*, preload=False):
    from tms_integrations.compat._environment import variables

    return variables(python_environment(), preload=preload)


def hook_variables():
    """Our hook under its own name, with no overlay."""
    from tms_integrations._native import paths

    return {"LD_PRELOAD": str(paths.HOOK)}
