"""Random, seeded sequences of everything a program can do, checked against a simple model."""

import contextlib
import functools
import os
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

from tests import fake_cuda
from tests.faults import injectors
from tests.support import CHUNK, holds, is_mapped, noise, region, settle, weights, zeros
from tms_integrations import MemorySaverError, PausedMemoryError

SEEDS = range(int(os.environ.get("MODEL_TEST_SEEDS", "4")))
STEPS = 120
SIZES = [1, 6912, 300_000, CHUNK, CHUNK + 1, 3 * CHUNK]
SOURCE = torch.cat([weights(3 * CHUNK), zeros(2 * CHUNK), noise(3 * CHUNK)])
SWITCHES = {
    "TMS_PACK": ["0", "1"],
    "TMS_PIN": ["0", "1"],
    "TMS_SKIP_UNCHANGED": ["0", "1"],
    "TMS_RETAIN_CPU_BACKUP": ["0", "1"],
    "TMS_HOST_LIMIT": ["", "0", "6MiB"],
}


@dataclass(eq=False)
class Item:
    tensor: torch.Tensor
    tag: str | None
    keep: str
    data: torch.Tensor | None  # None once the contents were dropped


class Machine:
    """Each `do_` method is one step on both the saver and the model."""

    def __init__(self, saver, tags, devices, seed, monkeypatch):
        self.saver, self.tags, self.devices = saver, tags, devices
        self.random, self.monkeypatch = random.Random(seed), monkeypatch
        self.items, self.paused, self.history = [], set(), []

    def step(self):
        steps = [name for name in dir(self) if name.startswith("do_")]
        self.history.append(self.random.choice([*steps, "do_pause", "do_resume", "do_resume"]))
        getattr(self, self.history[-1])()
        stats = self.saver.stats()
        assert {tag for tag in self.tags if stats[tag].state == "paused"} == self.paused
        assert all(stats[tag].device_bytes == 0 for tag in self.paused)
        for item in self.random.sample(self.items, min(3, len(self.items))):
            self.check(item)

    def check(self, item):
        assert is_mapped(item.tensor) == (item.tag not in self.paused)
        if item.tag not in self.paused and item.data is not None:
            assert holds(item.tensor, item.data)

    def some_data(self, nbytes):
        start = self.random.randrange(0, len(SOURCE) - nbytes, 2)
        return SOURCE[start : start + nbytes].clone()

    def nest(self):
        """A random stack of regions, and a function that allocates inside it."""
        choice, device = self.random.choice, self.random.choice(self.devices)
        depth = self.random.randrange(4)
        layers = [
            (choice([*self.tags, None]), choice(["host", "disk", "none"])) for _ in range(depth)
        ]
        data, refused = self.some_data(choice(SIZES)), any(tag in self.paused for tag, _ in layers)

        def run():
            expectation = pytest.raises(PausedMemoryError) if refused else contextlib.nullcontext()
            with expectation, contextlib.ExitStack() as stack:
                for tag, keep in layers:
                    layer = region(self.saver, tag, device, keep) if tag else self.saver.disable()
                    stack.enter_context(layer)
                tag, keep = layers[-1] if layers else (None, "none")
                return [Item(data.to(device, copy=True), tag, keep, data)]
            return []

        return run

    def do_allocate(self):
        self.items += self.nest()()

    def do_allocate_on_threads(self):
        with ThreadPoolExecutor(3) as pool:
            for future in [pool.submit(self.nest()) for _ in range(3)]:
                self.items += future.result()

    def do_free(self):
        self.random.shuffle(self.items)
        del self.items[min(12, len(self.items) * 3 // 4) :]

    def do_empty_cache(self):
        if self.devices != ["cpu"]:
            torch.cuda.empty_cache()

    def do_write(self):
        for item in self.items:
            if item.tag in self.paused or self.random.random() < 0.5:
                continue
            if item.data is None or self.random.random() < 0.5:
                item.data = self.some_data(item.tensor.nbytes)
            else:
                item.data[self.random.randrange(len(item.data))] ^= 1
            item.tensor.copy_(item.data)

    def do_flip_a_switch(self):
        variable = self.random.choice(list(SWITCHES))
        self.monkeypatch.setenv(variable, self.random.choice(SWITCHES[variable]))

    def perhaps_failing(self, call):
        """Runs the call, half of the time with one failure in it. Says whether it succeeded."""
        kinds = [
            (functools.partial(injectors.system_call, name), 3) for name in injectors.SYSTEM_ERRORS
        ]
        kinds += [(injectors.heap_allocation, 40)] * 3
        if fake_cuda.active():
            kinds += [(functools.partial(injectors.driver_call, "", 999), 200)] * 9
        if self.random.random() < 0.5:
            call()
            return True
        injector, most = self.random.choice(kinds)
        with injector(self.random.randint(1, most)) as fired:
            try:
                call()
                return True
            except MemorySaverError:
                pass
        assert fired()
        return False

    def do_pause(self):
        tag = self.random.choice(self.tags)
        backup = self.random.choice([None, None, None, "host", "disk", "none"])
        if not self.perhaps_failing(lambda: self.saver.pause(tag, backup=backup)):
            return
        for item in self.items:
            if item.tag == tag and tag not in self.paused and (backup or item.keep) == "none":
                item.data = None
        self.paused.add(tag)

    def do_resume(self):
        tag = self.random.choice(self.tags)
        call = self.random.choice(
            [self.saver.resume, lambda t: self.saver.resume_async(t).result(60)]
        )
        if self.perhaps_failing(lambda: call(tag)):
            self.paused.discard(tag)

    def do_prepare(self):
        tag = self.random.choice(self.tags)
        self.perhaps_failing(lambda: self.saver.prepare(tag).result(60))

    def do_read_backups(self):
        for item in self.items:
            if item.tag in self.paused and item.data is not None:
                zero_copy = self.random.random() < 0.5
                assert holds(self.saver.get_cpu_backup(item.tensor, zero_copy), item.data)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_saver_agrees_with_the_model(saver, new_tag, device, seed, monkeypatch):
    tags = [new_tag() for _ in range(3)]
    gpus = [f"cuda:{index}" for index in range(min(torch.cuda.device_count(), 2))]
    devices = ["cpu"] if device == "cpu" else gpus
    for tag in tags:
        with region(saver, tag, devices[0]):
            pass
    machine = Machine(saver, tags, devices, seed, monkeypatch)
    try:
        for _ in range(STEPS):
            machine.step()
    finally:
        print("Steps:", *machine.history)
    for tag in tags:
        saver.resume(tag)
    machine.paused.clear()
    while machine.items:
        machine.check(machine.items.pop())
    settle()
    for tag in tags:
        saver.pause(tag)
        saver.resume(tag)
        left = saver.stats()[tag]
        assert (left.size_bytes, left.device_bytes, left.host_bytes, left.disk_bytes) == (
            0,
            0,
            0,
            0,
        )


@pytest.mark.cuda
@pytest.mark.exclusive
def test_on_a_small_gpu_whatever_fits_succeeds(run_python):
    code = f"""
        import runpy, sys

        sys.argv[1:] = map(str, {SEEDS})
        runpy.run_module("tests.faults.small_gpu", run_name="__main__")
    """
    result = run_python(code, {"TMS_PACK": "0", "TMS_SKIP_UNCHANGED": "0"})
    assert int(result.stdout.split()[-1]) >= 10, "the GPU hardly ever filled up"
    assert "tms" not in result.stderr and "host memory" not in result.stderr
