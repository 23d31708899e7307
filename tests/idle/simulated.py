"""An engine that is only numbers, around a real `Idler`. It needs neither torch nor a GPU.

As a program, it takes its options as JSON and a request on each line of its input, and prints each
request that it has answered.
"""

import json
import logging
import os
import random
import select
import sys
import time
from collections import Counter
from pathlib import Path

from tests.idle.gpus import Holdings
from tms_integrations._engines.plugin import idle
from tms_integrations._engines.plugin.failures import Failure
from tms_integrations._engines.plugin.idle import Admit, Footprint, Idler, Refuse, Step
from tms_integrations._native import checkpoint, nvml
from tms_integrations._neighbours import folder as neighbours_folder

GIB = 1 << 30
CAPACITY = 100 * GIB
PARTS_AFTER = {
    Step.RELEASE_CACHE: {"weights", "context"},
    Step.RELEASE_WEIGHTS: {"context"},
    Step.RELEASE_CONTEXT: set(),
    Step.RESTORE_CONTEXT: {"context"},
    Step.WAKE: {"cache", "weights", "context"},
}


def use_simulated_gpus(folder, patch=setattr):
    """Any name is then a GPU. Returns the holdings of a process that takes no turns."""
    holdings = Holdings(folder)

    def gpu_memory(gpu):
        return nvml.GpuMemory(0, CAPACITY - holdings.totals()[gpu], CAPACITY)

    patch(neighbours_folder, "PARENT", Path(folder))
    patch(nvml, "gpu_memory", gpu_memory)
    patch(checkpoint, "obstacle", lambda: None)
    return holdings


class Engine:
    """Has one rank on each of `gpus`. Sizes are each rank's, in GiB."""

    def __init__(self, folder, name, gpus="a", cache=40, weights=20, context=1, headroom=0):
        self.idler = Idler(name, "dp0", logging.getLogger("test"))
        self.gpus = gpus
        self.sizes = {"cache": cache * GIB, "weights": weights * GIB, "context": context * GIB}
        self.headroom = headroom * GIB
        self.parts = set()
        self.running, self.refused, self.steps = [], {}, []
        self.failures = {}  # for a step, the failure that it meets
        self.asleep_by_request = self.shared = False
        self._holdings = Holdings(folder)

    def start(self, while_starting=lambda: None):
        size = sum(self.sizes.values())
        self.idler.start([(gpu, size / CAPACITY) for gpu in self.gpus])
        while_starting()
        self.ready()

    def ready(self):
        self.keep(PARTS_AFTER[Step.WAKE])
        sizes = *self.sizes.values(), self.headroom
        ranks = [Footprint(gpu, "", *sizes) for gpu in self.gpus]
        self.idler.ready(ranks, shares_weights=self._shares_weights)

    def keep(self, parts):
        self.parts = parts
        size = sum(self.sizes[part] for part in parts)
        self._holdings.set({gpu: size * ranks for gpu, ranks in Counter(self.gpus).items()})
        assert max(self.used().values()) <= CAPACITY, "a GPU is over its capacity"

    def used(self):
        totals = self._holdings.totals()
        return {gpu: totals[gpu] for gpu in self.gpus}

    def submit(self, request, **options):
        if not self.idler.hold(request, **options):
            self._run([request])

    def poll(self, during_step=lambda: None):
        action = self.idler.poll(busy=bool(self.running), asleep_by_request=self.asleep_by_request)
        if isinstance(action, Admit):
            self._run(action.requests)
        elif isinstance(action, Refuse):
            self.refused |= dict.fromkeys(action.requests, action.cause)
        elif action is not None:
            assert not self.running, f"told to {action.value} while it has requests"
            self.steps.append(action)
            during_step()
            if action not in self.failures:
                self.keep(PARTS_AFTER[action])
            failure = self.failures.get(action)
            self.idler.done(failure and Failure(*failure))
        return action

    def close(self):
        self.idler.close()
        self._holdings.close()

    def _shares_weights(self):
        assert not self.running, "asked about its weights while it has requests"
        return self.shared

    def _run(self, requests):
        assert self.asleep_by_request or "cache" in self.parts, "a request met released memory"
        self.running += requests


def _serve(folder, seed, flooded=False, **options):
    """A `flooded` engine gets a new request before each one ends, so it is never idle."""
    use_simulated_gpus(folder)
    engine, chance = Engine(folder, **options), random.Random(seed)

    def take_some_time():
        time.sleep(chance.uniform(0, 0.003))

    def measure_free_memory():
        before = engine.used()
        take_some_time()
        assert all(used <= before[gpu] for gpu, used in engine.used().items()), "room was taken"

    engine.start(measure_free_memory)
    unread = b""
    if flooded:
        engine.submit("flood")
    while True:
        acted = engine.poll(take_some_time)
        assert not engine.refused, engine.refused
        if select.select([0], [], [], 0 if acted else idle.POLL_SECONDS)[0]:
            if not (data := os.read(0, 1 << 16)):
                return
            *lines, unread = (unread + data).split(b"\n")
            for line in lines:
                engine.submit(line.decode())
        if engine.running and chance.random() < 0.7:
            if engine.running[0] == "flood":
                engine.submit("flood")
            print(engine.running.pop(0), flush=True)


if __name__ == "__main__":
    _serve(**json.loads(sys.argv[1]))
