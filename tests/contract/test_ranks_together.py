"""Eight processes pause at once under a real limit. tests/native/core/bookings.cpp needs no GPU."""

import contextlib
import subprocess
import sys

import pytest

from tests.conftest import python_environment
from tests.support import GiB, MiB
from tms_integrations._native import probes

BACKUP = GiB
ROOM = 3 * BACKUP + BACKUP // 2 + 256 * MiB  # for about three backups, and what stays spare
START_UP = 6 * GiB  # more than the ranks take at their first region
RANK = f"""
import os, torch
from tms_integrations import BackupError, torch_memory_saver as saver

mark = torch.arange(1, 200, dtype=torch.uint8).cuda()
print("started", flush=True)
os.environ["RAY_min_memory_free_bytes"] = input()
with saver.region("weights", enable_cpu_backup=True):
    tensor = torch.empty({BACKUP}, dtype=torch.uint8, device="cuda")
tensor[-len(mark) :].copy_(mark)
print("ready", flush=True)
input()
try:
    saver.pause()
    print("paused", flush=True)
except BackupError as error:
    print("refused" if "Ray" in str(error) else error, flush=True)
input()
saver.resume()
print("intact" if torch.equal(tensor[-len(mark) :].cpu(), mark.cpu()) else "damaged", flush=True)
"""


def available():
    return min(probes.host_limits().values())


@pytest.mark.gpu
@pytest.mark.exclusive
def test_eight_ranks_stay_below_rays_threshold():
    # With this share, the threshold is the free memory that the ranks are told to keep.
    variables = {"RAY_RAYLET_PID": 1, "RAY_memory_usage_threshold": 0, "TMS_PACK": 0}
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command, environment = [sys.executable, "-c", RANK], python_environment(variables)
        ranks = [
            stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
            for _ in range(8)
        ]

        def replies(to=None):
            for rank in ranks if to is not None else ():
                print(to, file=rank.stdin, flush=True)
            return [rank.stdout.readline().strip() for rank in ranks]

        assert set(replies()) == {"started"}
        keep_free = available() - ROOM - START_UP
        assert set(replies(keep_free)) == {"ready"}
        ballast = []
        while available() > keep_free + ROOM:
            ballast.append(b"x" * (64 * MiB))
        outcomes = replies("pause")  # how many fit depends a little on the machine's other programs
        assert set(outcomes) == {"paused", "refused"}, outcomes
        assert available() >= keep_free
        assert set(replies("resume")) == {"intact"}
