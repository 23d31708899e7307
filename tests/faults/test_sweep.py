"""Every driver call, host allocation and disk transfer of every verb fails once, in turn.

The verb must raise and change nothing, or find another way and do its whole job.
"""

import contextlib
import functools
import itertools

import pytest
import torch

from tests import fake_cuda
from tests.faults import injectors
from tests.support import CHUNK, holds, is_mapped, noise, open_files, place, settle, weights, zeros
from tms_integrations import MemorySaverError, _memory
from tms_integrations._native import registry

# These surround every other call. The C++ tests fail each of them; here a sample is enough.
CONTEXT_CALLS = {"cuCtxPushCurrent", "cuCtxPopCurrent", "cuThreadExchangeStreamCaptureMode"}
# From 10 MiB on, torch gives a tensor a segment of its own size.
MIXED = torch.cat([weights(CHUNK), noise(CHUNK), zeros(3 * CHUNK)])
SMALL = noise(1000)
LAYOUTS = {
    "cpu": [("cpu", "disk", MIXED), ("cpu", "none", SMALL)],
    "two gpus": [
        ("cuda:0", "host", MIXED),
        ("cuda:0", "none", SMALL),
        ("cuda:1", "host", SMALL),
        ("cuda:1", "disk", MIXED),
    ],
    # Large enough to reach a lane that copies by kernel, and to deepen the disk's ring.
    "long": [("cuda:0", "host", MIXED.repeat(14)), ("cuda:0", "disk", noise(36 * CHUNK))],
}


class Scene:
    """One tag's tensors, and each verb with what must hold after it."""

    def __init__(self, saver, tag, layout):
        self.saver, self.tag, self.layout = saver, tag, layout
        self.tensors = [place(saver, tag, where, data, keep) for where, keep, data in layout]
        self.extra = []

    def check(self, state):
        stats = self.saver.stats()[self.tag]
        assert stats.state == state
        if state == "paused":
            assert stats.device_bytes == 0 and not any(map(is_mapped, self.tensors))
            return
        for tensor, (_, keep, data) in zip(self.tensors, self.layout, strict=True):
            assert is_mapped(tensor) if keep == "none" else holds(tensor, data)

    def attempt(self, verb, injection):
        """Runs a verb under a failure, then completes the cycle. Returns (fired, raised)."""
        before = "paused" if verb in ("resume", "read") else "active"
        after = "paused" if verb in ("pause", "read") else "active"
        if before == "paused":
            self.saver.pause(self.tag)
        raised = False
        with injection as fired:
            try:
                result = getattr(self, verb)()
            except (MemorySaverError, torch.OutOfMemoryError):
                raised = True
        if raised:
            self.check(before)
            result = getattr(self, verb)()
        self.check(after)
        assert verb != "read" or holds(result, MIXED)
        if verb in ("prepare", "allocate"):
            self.extra.clear()
            self.saver.pause(self.tag)
        self.saver.resume(self.tag)
        self.check("active")
        return fired(), raised

    def pause(self):
        self.saver.pause(self.tag)

    def resume(self):
        self.saver.resume(self.tag)

    def prepare(self):
        self.saver.prepare(self.tag).result(60)

    def read(self):
        return self.saver.get_cpu_backup(self.tensors[0])

    def allocate(self):
        where = self.layout[-1][0]
        for nbytes in 3 * CHUNK * 2, 17 * CHUNK:
            with self.saver.region(self.tag, device=where):
                self.extra.append(torch.empty(nbytes, dtype=torch.uint8, device=where))

    def sweep(self, verb, injector, step=1):
        """Returns how many calls were failed, and how many of those raised."""
        outcomes = (self.attempt(verb, injector(nth)) for nth in itertools.count(1, step))
        raised = [raised for _, raised in itertools.takewhile(lambda pair: pair[0], outcomes)]
        return len(raised), sum(raised)


@pytest.fixture(params=["cpu", pytest.param("two gpus", marks=pytest.mark.fake)])
def scene(request, saver, tag, folder, monkeypatch):
    # Without retention each cycle makes its backups anew, and so passes every call site.
    monkeypatch.setenv("TMS_RETAIN_CPU_BACKUP", "0")
    made = Scene(saver, tag, LAYOUTS[request.param])

    def resources():
        saver.pause(tag)
        saver.resume(tag)
        settle()
        return len(open_files()), fake_cuda.active() and fake_cuda.driver().resources()

    before = resources()
    yield made
    assert resources() == before


@pytest.mark.fake
@pytest.mark.parametrize("scene", ["two gpus"], indirect=True)
@pytest.mark.parametrize("verb", ["pause", "resume", "prepare", "allocate"])
def test_each_driver_call(scene, fake, verb):
    if verb == "resume":
        scene.pause()
    with fake.recording() as calls:
        getattr(scene, verb)()
    scene.extra.clear()
    scene.pause()
    scene.resume()
    raised = 0
    for function in sorted(set(calls)):
        errors = [fake_cuda.UNKNOWN_ERROR]
        if function in ("cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemAddressReserve"):
            errors.append(fake_cuda.OUT_OF_MEMORY)
        for error in errors:
            injector = functools.partial(injectors.driver_call, function, error)
            counts = scene.sweep(verb, injector, step=13 if function in CONTEXT_CALLS else 1)
            assert counts[0] > 0, function
            raised += counts[1]
    assert raised > 0 or verb == "allocate"  # which newer releases of torch try a second time


@pytest.mark.fake
@pytest.mark.parametrize("scene", ["long"], indirect=True)
@pytest.mark.parametrize(
    "function", ["cuStreamQuery", "cuMemHostGetDevicePointer", "cuMemHostRegister"]
)
def test_each_driver_call_that_only_a_long_resume_makes(scene, function):
    injector = functools.partial(injectors.driver_call, function, fake_cuda.UNKNOWN_ERROR)
    assert scene.sweep("resume", injector)[0] > 0


@pytest.mark.parametrize("verb", ["pause", "resume", "prepare", "read"])
def test_each_system_call(scene, verb):
    counts = [
        scene.sweep(verb, functools.partial(injectors.system_call, function))
        for function in injectors.SYSTEM_ERRORS
    ]
    assert any(raised for _, raised in counts)


@pytest.mark.parametrize("verb", ["pause", "resume", "prepare", "read", "allocate"])
def test_each_heap_allocation(scene, verb):
    failed, _ = scene.sweep(verb, injectors.heap_allocation)
    assert failed > 0


@pytest.mark.fake
@pytest.mark.parametrize("full", [False, True], ids=["with room", "by way of the host"])
@pytest.mark.parametrize(
    "function", ["cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemUnmap", "cuLaunchKernel"]
)
def test_each_driver_call_of_a_compaction(saver, tag, neighbour, function, full):
    data = noise(3 * CHUNK)
    with saver.region(tag):
        torch.empty(40 * CHUNK, dtype=torch.uint8, device="cuda")
        tensors = [data.cuda() for _ in range(3)][::2]
    torch.cuda.empty_cache()
    if full:
        neighbour.fill()
    for nth in itertools.count(1):
        with (
            injectors.driver_call(function, fake_cuda.UNKNOWN_ERROR, nth) as fired,
            contextlib.suppress(MemorySaverError),
        ):
            registry.compact(0, 2**63)
        assert all(holds(tensor, data) for tensor in tensors)
        if not fired():
            break
    assert nth > 1 and saver.stats()[tag].device_bytes == 6 * CHUNK


@pytest.mark.fake
def test_each_driver_call_and_heap_allocation_of_sharing(saver, tag, fake):
    """This process is both the owner and the holder, so both sides' calls fail."""
    data = [MIXED, SMALL]
    tensors = [place(saver, tag, "cuda", one) for one in data]
    offers = _memory.export_tensors(tensors)

    def resources():
        assert not _memory.shares_anything()
        return len(open_files()), fake.resources()

    def share():
        assert all(map(holds, _memory.import_tensors(offers), data))

    share()
    before = resources()
    failures = [
        functools.partial(injectors.driver_call, "", error)
        for error in (fake_cuda.UNKNOWN_ERROR, fake_cuda.OUT_OF_MEMORY)
    ]
    for injector in *failures, injectors.heap_allocation:
        for nth in itertools.count(1):
            with injector(nth) as fired, contextlib.suppress(MemorySaverError):
                share()
            assert resources() == before
            if not fired():
                break
        assert nth > 10
    saver.pause(tag)
