import subprocess
import sys

import pytest

from tests.conftest import python_environment


@pytest.fixture
def command():
    """Runs `python -m tms_integrations ARGUMENTS...` with extra variables."""

    def run(*arguments, **variables):
        return subprocess.run(
            [sys.executable, "-m", "tms_integrations", *arguments],
            env=python_environment(variables),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )

    return run
