"""Real processes that take turns at two simulated GPUs, in seeded random sequences.

Each process checks for itself that no GPU is ever over its capacity, and that no request meets
released memory. Requests never time out, so a deadlock or a starved engine leaves one unanswered.
"""

import itertools
import json
import os
import random
import select
import subprocess
import sys

import pytest

from tests.conftest import python_environment

pytestmark = pytest.mark.script
PATIENCE_SECONDS = 120
# No two on one GPU can be awake together, but for "small". "ab" and "ba" each need both GPUs.
ENGINES = {
    "flooded": {"gpus": "a", "cache": 40, "weights": 20, "flooded": True},
    "ab": {"gpus": "ab", "cache": 35, "weights": 25},
    "ba": {"gpus": "ba", "cache": 50, "weights": 30, "headroom": 5},
    "two ranks on b": {"gpus": "bb", "cache": 20, "weights": 10},
    "small": {"gpus": "a", "cache": 10, "weights": 5},
}


class Process:
    def __init__(self, folder, name, chance):
        options = {"folder": str(folder), "seed": chance.random(), "name": name, **ENGINES[name]}
        variables = {
            "TMS_IDLE_SLEEP": chance.choice(["10ms", "forever"]),
            "TMS_IDLE_RELEASE_CONTEXT": chance.choice(["20ms", "forever", "off"]),
            "TMS_RESUME_TIMEOUT": "forever",
            "PROMETHEUS_MULTIPROC_DIR": None,
        }
        self.name, self.waiting, self._unread = name, set(), b""
        self.popen = subprocess.Popen(
            [sys.executable, "-m", "tests.idle.simulated", json.dumps(options)],
            env=python_environment(variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def send(self, request):
        self.waiting.add(request)
        self.popen.stdin.write(f"{request}\n".encode())

    def wait_for_answers(self):
        output = self.popen.stdout
        for _ in range(PATIENCE_SECONDS * 200):  # A flooded engine prints all the time.
            if not self.waiting:
                return
            assert select.select([output], [], [], PATIENCE_SECONDS)[0], f"{self.name} is stuck"
            data = os.read(output.fileno(), 1 << 16)
            assert data, f"{self.name} has failed"
            *lines, self._unread = (self._unread + data).split(b"\n")
            self.waiting -= {line.decode() for line in lines}
        pytest.fail(f"{self.name} never answered {self.waiting}")

    def kill(self):
        had_failed = self.popen.poll() is not None
        self.popen.kill()
        self.popen.communicate()
        return had_failed


@pytest.mark.parametrize("seed", json.loads(os.environ.get("TURNS_SEEDS", "[1, 2]")))
def test_every_request_to_a_living_engine_is_answered(tmp_path, seed):
    chance, serial = random.Random(seed), map(str, itertools.count())
    engines = {name: Process(tmp_path, name, chance) for name in ENGINES}  # They start at once.
    try:
        for round_number in range(24):
            for name in chance.sample(list(engines), chance.randint(1, len(engines))):
                for _ in range(chance.randint(1, 3)):
                    engines[name].send(next(serial))
            names = chance.sample(list(engines), len(engines))
            if round_number % 8 == 4:
                # Once one has its answers, the others are in the midst of their turns.
                engines[names.pop()].wait_for_answers()
                victim = chance.choice(names)
                assert not engines[victim].kill(), f"{victim} had failed"
                engines[victim] = Process(tmp_path, victim, chance)
            for name in names:
                engines[name].wait_for_answers()
        for engine in engines.values():
            engine.send(next(serial))
            engine.wait_for_answers()
    finally:
        failed = [name for name, engine in engines.items() if engine.kill()]
    assert failed == []
