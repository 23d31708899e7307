"""Offers of memory under a tag, and the processes that hold it."""

import contextlib
import json
import logging
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from tests.contract.remote import RemoteError
from tests.support import (
    CHUNK,
    MiB,
    allocate,
    holds,
    is_mapped,
    noise,
    place,
    settle,
    used_bytes,
)
from tms_integrations import MemorySaverError, PausedMemoryError, _memory
from tms_integrations._engines.plugin.memory import EngineMemory
from tms_integrations._native import checkpoint, registry
from tms_integrations._neighbours import this_process

pytestmark = pytest.mark.cuda

OPEN = "from tms_integrations import _memory; held = _memory.import_tensors(offers)"
OWN = """
from tms_integrations import _memory, torch_memory_saver as saver
owned = place(saver, "weights", "cuda", noise(3 * MiB))
result = _memory.export_tensors([owned])
"""


def share(remote, *tensors, **options):
    """The remote's list `held` holds the tensors."""
    remote.run(OPEN, offers=json.loads(json.dumps(_memory.export_tensors(tensors, **options))))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_holder_gets_views_of_the_same_memory(saver, tag, remote):
    data = noise(64 * 96 * 2).view(torch.bfloat16).view(64, 96)
    fused, large = place(saver, tag, "cuda", data), place(saver, tag, "cuda:0", noise(40 * MiB))
    views = [fused, fused[8:24], fused.t()[1::2], fused.view(torch.int32)[3, 5], large]
    share(remote, *views)
    geometry = "[(t.dtype, t.shape, t.stride(), t.storage_offset(), t.device) for t in held]"
    assert remote.value(geometry) == eval(geometry, {"held": views})
    assert remote.value("len({t.untyped_storage().data_ptr() for t in held})") == 2
    assert remote.value("holds(held[1], rows) and holds(held[4], noise(40 * MiB))", rows=data[8:24])
    large.copy_(noise(40 * MiB, seed=1))
    assert remote.value("holds(held[4], noise(40 * MiB, seed=1))")


def test_a_holder_sees_the_writes_that_were_queued_before_the_offer(saver, tag, remote):
    tensor, source = allocate(saver, tag, "cuda", MiB), noise(MiB).cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor.copy_(source)
    share(remote, tensor)
    assert remote.value("holds(held[0], noise(MiB))")


def test_a_holder_can_write_only_what_was_offered_as_writable(saver, tag, remote):
    tensor = place(saver, tag, "cuda", noise(MiB))
    write = "held[0].copy_(noise(MiB, seed)); torch.cuda.synchronize()"
    share(remote, tensor, writable=True)
    remote.run(write, seed=1)
    assert holds(tensor, noise(MiB, 1))
    share(remote, tensor)
    with pytest.raises(RemoteError, match="CUDA error"):
        remote.run(write, seed=2)
    assert holds(tensor, noise(MiB, 1))


def test_a_pause_is_refused_until_the_last_view_has_gone(saver, new_tag, remote):
    tag, other = new_tag(), new_tag()
    tensor, free = place(saver, tag, "cuda", noise(MiB)), place(saver, other, "cuda", noise(MiB))
    share(remote, tensor)
    remote.run("view = held.pop()[10:]")
    before = saver.stats()[tag].device_bytes
    named = rf"process {remote.process.pid} \(.+\) holds 1.00 MiB of tag '{tag}'"
    with pytest.raises(MemorySaverError, match=named + ".*Nothing has changed"):
        _memory.pause({other: None, tag: None})
    with pytest.raises(MemorySaverError, match=named):
        _memory.pause_async({tag: None}).result(60)
    stats = saver.stats()
    assert (stats[tag].state, stats[tag].device_bytes) == ("active", before) and is_mapped(free)
    assert re.search(named, repr(stats))
    assert _memory.shares_anything() and remote.value("_memory.shares_anything()")
    saver.pause(other)
    assert remote.value("holds(view, noise(MiB)[10:])")

    remote.run("del view")
    saver.pause(tag)
    assert not _memory.shares_anything() and not remote.value("_memory.shares_anything()")


def test_an_offer_holds_nothing_and_outlasts_a_pause(saver, tag, remote):
    tensor = place(saver, tag, "cuda", noise(MiB))
    offers = _memory.export_tensors([tensor])
    saver.pause(tag)
    with pytest.raises(PausedMemoryError, match=tag):
        _memory.export_tensors([tensor])
    with pytest.raises(RemoteError, match=rf"PausedMemoryError.*resume\('{tag}'\)"):
        remote.run(OPEN, offers=offers)
    saver.resume(tag)
    remote.run(OPEN + "; assert holds(held.pop(), noise(MiB))")
    assert not _memory.holders()
    del tensor
    with pytest.raises(RemoteError, match="deleted or resized"):
        remote.run(OPEN)


def test_a_failed_import_holds_nothing(saver, tag, monkeypatch):
    monkeypatch.setattr("tms_integrations._memory.sharing.channel.ITEMS_PER_MESSAGE", 1)
    tensors = [place(saver, tag, "cuda", noise(100)) for _ in range(2)]
    offers = _memory.export_tensors(tensors)
    tensors[1].untyped_storage().resize_(0)
    with pytest.raises(MemorySaverError, match="deleted or resized") as kept_traceback:
        _memory.import_tensors(offers)
    assert kept_traceback and not _memory.shares_anything()


def test_what_cannot_be_shared_is_refused_with_the_reason(saver, tag):
    tagged = place(saver, tag, "cuda", torch.ones(4, dtype=torch.complex64))
    for tensor, reason in [
        (noise(100).cuda(), "not allocated in a region"),
        (place(saver, tag, "cpu", noise(100), "none"), "only GPU memory"),
        (tagged.conj(), "plain, dense"),
    ]:
        with pytest.raises(ValueError, match=reason):
            _memory.export_tensors([tagged, tensor])
    [offer] = _memory.export_tensors([tagged])
    offer["storage"]["gpu"] = "another"
    with pytest.raises(MemorySaverError, match="CUDA_VISIBLE_DEVICES"):
        _memory.import_tensors([offer])
    assert not _memory.shares_anything()


def test_each_side_refuses_another_user(saver, tag, remote, monkeypatch):
    """One side is made to take itself for another user, so only that side's check can fail."""
    tensors = [place(saver, tag, "cuda", noise(100)) for _ in range(2)]
    another = (os.getuid() + 1,) * 3

    def refused_by_the_owner():
        with monkeypatch.context() as patch, pytest.raises(RemoteError, match="another user"):
            patch.setattr(os, "getresuid", lambda: another)
            share(remote, tensors[1])

    refused_by_the_owner()
    remote.run("own, os.getresuid = os.getresuid, lambda: another", another=another)
    with pytest.raises(RemoteError, match="belongs to user"):
        share(remote, tensors[0])
    assert not _memory.holders()
    remote.run("os.getresuid = own")
    share(remote, tensors[0])
    refused_by_the_owner()  # also on a connection that is open


def test_imported_memory_is_known_as_such(saver, tag, remote):
    tensor = place(saver, tag, "cuda", noise(3 * MiB))
    share(remote, tensor)
    assert not _memory.is_imported(tensor.data_ptr())
    remote.run(
        """
from tms_integrations import torch_memory_saver as saver
with saver.disable():
    own = noise(MiB).cuda()
address, stats = held[0][MiB:].data_ptr(), saver.stats(largest=5)
assert _memory.is_imported(address) and not _memory.is_imported(own.data_ptr())
assert [one.nbytes for one in stats.largest_untagged] == [MiB] and stats.untagged_bytes == CHUNK
assert f"holds 3.00 MiB of process {owner}" in repr(stats)
held.clear()
assert not _memory.is_imported(address) and not address_is_mapped(address, "cuda")
""",
        owner=os.getpid(),
    )


def test_a_tensor_that_its_owner_deletes_stays_whole_until_it_is_let_go(saver, tag, remote):
    share(remote, tensor := place(saver, tag, "cuda", noise(MiB)))
    del tensor
    settle()
    later = place(saver, tag, "cuda", noise(MiB, seed=1))
    assert remote.value("holds(held.pop(), noise(MiB))") and not _memory.holders()
    del later
    settle()
    assert saver.stats()[tag].device_bytes == 0


def test_held_memory_is_counted_even_if_its_owner_frees_the_storage(saver, tag, remote):
    share(remote, tensor := place(saver, tag, "cuda", noise(40 * MiB)))
    tensor.untyped_storage().resize_(0)
    settle()
    stats = saver.stats()[tag]
    assert (stats.size_bytes, stats.device_bytes) == (0, 40 * MiB)
    with pytest.raises(MemorySaverError, match=r"holds 40\.00 MiB"):
        saver.pause(tag)
    assert remote.value("holds(held.pop(), noise(40 * MiB))")
    assert saver.stats()[tag].device_bytes == 0


def test_compaction_leaves_held_slabs_alone(saver, tag, remote):
    with saver.region(tag):
        torch.empty(40 * CHUNK, dtype=torch.uint8, device="cuda")
        tensor = noise(3 * CHUNK).cuda()
    torch.cuda.empty_cache()
    share(remote, tensor)
    registry.compact(0, 2**63)
    tensor.copy_(noise(3 * CHUNK, seed=1))
    assert remote.value("holds(held.pop(), noise(3 * CHUNK, seed=1))")
    assert saver.stats()[tag].device_bytes == 40 * CHUNK
    registry.compact(0, 2**63)
    assert saver.stats()[tag].device_bytes == 3 * CHUNK


def test_many_slabs_need_few_descriptors_and_keep_none(saver, tag, remote):
    tensors = [allocate(saver, tag, "cuda", MiB // 2) for _ in range(4)]
    tensors += [allocate(saver, f"{tag} {n % 6}", "cuda", MiB) for n in range(300)]
    for number, tensor in enumerate(tensors):
        tensor[-100:].copy_(noise(100, number))
    share(remote, tensors[0])
    remote.run("""
import resource
before = len(open_files())
resource.setrlimit(resource.RLIMIT_NOFILE, (before + 90, before + 90))
""")
    share(remote, *tensors)
    assert remote.value("all(holds(t[-100:], noise(100, n)) for n, t in enumerate(held))")
    assert remote.value("held[3].data_ptr() - held[0].data_ptr()") == 3 * MiB // 2  # one mapping
    assert remote.value("len(open_files()) - before") < 6  # a driver may open some for itself

    remote.run("del held[1:]; resource.setrlimit(resource.RLIMIT_NOFILE, (before + 9, before + 9))")
    with pytest.raises(RemoteError, match="too many open files"):
        share(remote, *tensors)
    assert [holder.nbytes for holder in _memory.holders()] == [MiB // 2]


def test_what_a_killed_holders_forked_child_keeps_is_reported(saver, tag, remote, warned):
    share(remote, tensor := place(saver, tag, "cuda", noise(MiB)))
    child = remote.run("""
import time
near, far = os.pipe()
if (result := os.fork()) == 0:
    held.clear()
    os.write(far, b"ready")
    time.sleep(600)
    os._exit(0)
os.read(near, 5)
""")
    try:
        assert len(_memory.holders([tag])) == 1
        remote.process.kill()
        wait_until(lambda: not _memory.holders())
        saver.pause(tag)
        [warning] = warned()
        assert re.search(f"process {remote.process.pid} .* cannot free the 1.00 MiB", warning)
        assert warning in repr(saver.stats())
        saver.resume(tag)
        assert holds(tensor, noise(MiB))
    finally:
        os.kill(child, signal.SIGKILL)
    wait_until(lambda: "Shared" not in repr(saver.stats()))


def test_the_tensors_of_a_killed_owner_stay_readable(remote, tmp_path):
    offers = remote.run(OWN)
    [tensor] = _memory.import_tensors(offers)
    remote.kill()
    torch.save(tensor, tmp_path / "saved")
    assert holds(torch.load(tmp_path / "saved", map_location="cpu"), noise(3 * MiB))
    del tensor
    assert not _memory.shares_anything()
    with pytest.raises(MemorySaverError, match=f"cannot reach process {remote.process.pid}"):
        _memory.import_tensors(offers)


@pytest.mark.exclusive
def test_shared_memory_is_on_the_gpu_once_and_is_freed_in_the_end(saver, tag, remote):
    share(remote, small := allocate(saver, tag, "cuda", 100))  # this makes the remote's context
    tensor = allocate(saver, tag, "cuda", 128 * MiB, "none")
    settle()
    before = used_bytes("cuda")
    share(remote, tensor, small)
    assert used_bytes("cuda") < before + 32 * MiB
    with pytest.raises(MemorySaverError, match="holds"):
        saver.pause(tag)
    remote.run("held.clear()")
    saver.pause(tag)
    wait_until(lambda: used_bytes("cuda") <= before - 96 * MiB)

    saver.resume(tag)
    share(remote, tensor)
    remote.kill()
    settle()
    before = used_bytes("cuda")
    saver.pause(tag)
    wait_until(lambda: used_bytes("cuda") <= before - 96 * MiB)


def test_threads_that_import_and_let_go_never_meet_paused_memory(saver, tag):
    data = [noise(1000, seed) for seed in range(3)]
    tensors = [place(saver, tag, "cuda", one) for one in data]

    def hold_often(offer, expected):
        for _ in range(15):
            with contextlib.suppress(MemorySaverError):
                assert holds(*_memory.import_tensors([offer]), expected)

    with ThreadPoolExecutor(3) as threads:
        pairs = zip(_memory.export_tensors(tensors), data, strict=True)
        running = [threads.submit(hold_often, *pair) for pair in pairs]
        while wait(running, 0.01).not_done:
            with contextlib.suppress(MemorySaverError):
                saver.pause(tag)
            saver.resume(tag)
    assert not any(one.exception() for one in running) and not _memory.shares_anything()


def test_a_tensor_that_dies_during_a_capture_does_not_break_it(saver, tag):
    tensor = place(saver, tag, "cuda", noise(MiB))
    held, copy = _memory.import_tensors(_memory.export_tensors([tensor])), noise(MiB, 1).cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        held.clear()
        copy.copy_(tensor)
    graph.replay()
    assert holds(copy, noise(MiB))
    assert not _memory.holders()


@pytest.mark.fake
@pytest.mark.parametrize("claims", [0, 1], ids=["says so", "claims otherwise"])
def test_a_gpu_that_cannot_export_still_pauses(remote, claims):
    remote.run("fake_cuda.driver().refuse_exports(claims)", claims=claims)
    offers = remote.run(OWN)
    with pytest.raises(MemorySaverError, match=r"cannot export.*disable\(\)"):
        _memory.import_tensors(offers)
    remote.run("saver.pause(); saver.resume(); assert holds(owned, noise(3 * MiB))")


def test_with_sharing_off_nothing_can_be_exported(remote):
    remote.run("os.environ['TMS_SHARING'] = '0'")
    with pytest.raises(RemoteError, match="'weights', because TMS_SHARING is off"):
        remote.run(OWN)
    remote.run("""
from tms_integrations._native import sharing
windows = sharing.hold([(owned.data_ptr(), 1)])
""")
    with pytest.raises(RemoteError, match="cannot export this memory"):
        remote.run("sharing.export(windows)")


@pytest.mark.fake
def test_the_context_is_kept_while_anything_is_shared(saver, tag, monkeypatch):
    monkeypatch.setattr(this_process(), "notice", this_process().notice)
    memory = EngineMemory("An engine", "rank0", logging.getLogger("test"))
    offers = _memory.export_tensors([tensor := place(saver, tag, "cuda", noise(100))])
    held = _memory.import_tensors(offers)
    with pytest.raises(MemorySaverError, match="shared with another process"):
        memory.release_context()
    assert checkpoint.obstacle() is None and holds(held.pop(), tensor)
    monkeypatch.setattr(checkpoint, "is_released", lambda: True)
    with pytest.raises(PausedMemoryError, match="released its CUDA context"):
        _memory.import_tensors(offers)
