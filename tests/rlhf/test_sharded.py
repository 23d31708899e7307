"""The ranks of a sharded trainer feed an engine together, and fail together."""

import subprocess
import sys

import pytest

from tests.conftest import python_environment
from tests.rlhf import sharded_trainer

pytestmark = [pytest.mark.fake, pytest.mark.script]


def test_two_ranks_on_two_gpus(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", sharded_trainer.__name__, str(tmp_path)],
        env=python_environment({"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}),
        capture_output=True,
        text=True,
        timeout=300,
    )
    for check in sharded_trainer.CHECKS:
        for rank in (0, 1):
            assert f"{check} passed on rank {rank}" in result.stdout, result.stderr
