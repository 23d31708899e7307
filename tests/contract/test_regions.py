"""Which allocations a region takes, and what happens to them when they are freed."""

import contextlib
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import (
    GiB,
    MiB,
    address_is_mapped,
    allocate,
    holds,
    is_mapped,
    kept_bytes,
    noise,
    place,
    real_gpu,
    region,
    settle,
)
from tms_integrations import MemorySaverError, PausedMemoryError
from tms_integrations._torch import allocator


def empty(device, nbytes=1000):
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def test_the_default_device_is_the_gpu_if_there_is_one(saver, tag):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with saver.region(tag):
        tensor = empty(device)
    saver.pause(tag)
    assert not is_mapped(tensor)


@pytest.mark.cuda
@pytest.mark.parametrize("spelling", [0, "cuda", "cuda:0", torch.device("cuda", 0)])
def test_a_cuda_region_leaves_cpu_tensors_alone(saver, tag, spelling):
    with saver.region(tag, device=spelling):
        on_gpu, on_cpu = empty("cuda"), empty("cpu")
    saver.pause(tag)
    assert is_mapped(on_cpu) and not is_mapped(on_gpu)


def test_a_region_ends_when_its_block_raises(saver, tag, device):
    with pytest.raises(KeyError), region(saver, tag, device):
        inside = empty(device)
        raise KeyError
    outside = empty(device)
    saver.pause(tag)
    assert is_mapped(outside) and not is_mapped(inside)


def test_the_innermost_region_wins(saver, new_tag, device):
    outer, inner = new_tag(), new_tag()
    with region(saver, outer, device):
        owned = [empty(device)]
        with region(saver, inner, device):
            nested = empty(device)
            with region(saver, outer, device):
                owned.append(empty(device))
        owned.append(empty(device))
    saver.pause(outer)
    assert is_mapped(nested) and not any(map(is_mapped, owned))
    saver.pause(inner)
    assert not is_mapped(nested)


def test_a_paused_tag_refuses_new_regions(saver, tag, device):
    data = noise(1000)
    tensor = place(saver, tag, device, data)
    saver.pause(tag)
    with pytest.raises(PausedMemoryError, match=tag) as caught:
        allocate(saver, tag, device, 1000)
    assert "resume" in str(caught.value).lower()
    assert is_mapped(empty(device))
    saver.resume(tag)
    assert holds(tensor, data) and holds(place(saver, tag, device, data), data)


@pytest.mark.parametrize("caller", ["same thread", "another thread"])
def test_an_open_region_cannot_be_paused(saver, tag, device, caller):
    with region(saver, tag, device), ThreadPoolExecutor(1) as pool:
        tensor = empty(device)
        with pytest.raises(MemorySaverError, match=tag):
            saver.pause(tag) if caller == "same thread" else pool.submit(saver.pause, tag).result()
        assert is_mapped(tensor)
    saver.pause(tag)
    assert not is_mapped(tensor)


def test_another_tag_may_be_paused_inside_a_region(saver, new_tag, device):
    other, opened, data = new_tag(), new_tag(), noise(3 * MiB)
    kept, dead = place(saver, other, device, data), allocate(saver, other, device, 40 * MiB)
    del dead
    with region(saver, opened, device):
        saver.pause(other)
        mine = empty(device)
        assert is_mapped(mine) and not is_mapped(kept)
        saver.resume(other)
    assert holds(kept, data)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("nbytes", [512, 3 * MiB, 40 * MiB])
def test_memory_freed_under_one_tag_serves_no_other(saver, new_tag, device, nbytes, nested):
    first, second, data = new_tag(), new_tag(), noise(nbytes)
    with contextlib.ExitStack() as stack:
        stack.enter_context(region(saver, first, device))
        anchor, freed = empty(device), empty(device, nbytes)
        del freed
        if not nested:
            stack.close()
        tagged = place(saver, second, device, data)
    untagged = data.to(device, copy=True)
    saver.pause(first)
    assert holds(tagged, data) and holds(untagged, data) and not is_mapped(anchor)
    assert holds(data.to(device, copy=True), data)
    assert holds(place(saver, second, device, data), data)


def test_a_region_is_never_served_from_untagged_memory(saver, tag, device):
    cached = empty(device, 3 * MiB)
    del cached
    tensor = allocate(saver, tag, device, 3 * MiB)
    saver.pause(tag)
    assert not is_mapped(tensor)


def test_several_threads_enter_one_tag_at_once(saver, tag, device):
    count = 8
    together = threading.Barrier(count, timeout=60)
    data = [noise(MiB + seed, seed) for seed in range(count)]

    def work(one):
        with region(saver, tag, device):
            together.wait()
            tensor = one.to(device, copy=True)
            together.wait()
        return tensor

    with ThreadPoolExecutor(count) as pool:
        tensors = list(pool.map(work, data))
    saver.pause(tag)
    assert not any(map(is_mapped, tensors))
    saver.resume(tag)
    assert all(map(holds, tensors, data))


def test_a_region_does_not_take_another_threads_memory(saver, tag, device):
    with region(saver, tag, device), ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(empty, device).result()
    saver.pause(tag)
    assert is_mapped(theirs)


@pytest.mark.exclusive
@pytest.mark.parametrize("when", ["inside the region", "after it"])
def test_dead_memory_is_neither_copied_nor_mapped_again(saver, tag, device, when):
    size, data = 8 * GiB if real_gpu(device) else 96 * MiB, noise(1000)
    with region(saver, tag, device):
        live, dead = data.to(device, copy=True), empty(device, size)
        dead[: 32 * MiB].copy_(noise(32 * MiB))
        if when == "inside the region":
            dead = None
    dead = None
    saver.pause(tag)
    assert kept_bytes(saver.stats()[tag]) <= 4 * MiB
    saver.resume(tag)
    assert saver.stats()[tag].device_bytes <= 8 * MiB
    assert holds(live, data)


@pytest.mark.parametrize("keep", ["host", "disk"])
def test_a_tensor_freed_while_paused_loses_its_backup_and_stays_unmapped(saver, tag, device, keep):
    data = noise(1000)
    live = place(saver, tag, device, data, keep)
    doomed = place(saver, tag, device, noise(40 * MiB), keep)
    address = doomed.data_ptr()
    saver.pause(tag)
    assert kept_bytes(saver.stats()[tag]) >= 40 * MiB
    del doomed
    settle()
    assert kept_bytes(saver.stats()[tag]) <= 4 * MiB
    saver.resume(tag)
    assert saver.stats()[tag].device_bytes <= 8 * MiB
    assert device == "cpu" or not address_is_mapped(address, device)
    assert holds(live, data)


def test_entering_a_region_again_and_again_does_not_pile_up_memory(saver, tag, device):
    for _ in range(200):
        allocate(saver, tag, device, 3 * MiB)
    assert saver.stats()[tag].device_bytes <= 40 * MiB


def test_small_tensors_from_many_entries_share_memory(saver, tag, device):
    tensors = [allocate(saver, tag, device, 1024) for _ in range(500)]
    assert saver.stats()[tag].device_bytes <= 8 * MiB
    saver.pause(tag)
    assert not is_mapped(tensors[0]) and not is_mapped(tensors[-1])


def test_collecting_garbage_inside_a_region_is_harmless(saver, new_tag, device):
    old, current = new_tag(), new_tag()
    cycle = [allocate(saver, old, device, 40 * MiB)]
    cycle.append(cycle)
    saver.pause(old)
    saver.resume(old)
    with region(saver, current, device):
        del cycle
        gc.collect()
        settle()
        assert is_mapped(empty(device))


def test_disable_gives_ordinary_memory_inside_a_region(saver, tag, device):
    data = noise(1000)
    with region(saver, tag, device):
        before = empty(device)
        with saver.disable():
            ordinary = data.to(device, copy=True)
        after = empty(device)
    saver.pause(tag)
    assert holds(ordinary, data) and not is_mapped(before) and not is_mapped(after)


def test_disable_works_while_paused_and_a_region_nests_inside_it(saver, new_tag, device):
    paused, nested, data = new_tag(), new_tag(), noise(1000)
    asleep = allocate(saver, paused, device, 1000)
    saver.pause(paused)
    with saver.disable():
        ordinary = data.to(device, copy=True)
        managed = allocate(saver, nested, device, 1000)
    saver.pause(nested)
    assert holds(ordinary, data) and not is_mapped(managed) and not is_mapped(asleep)


@pytest.mark.cuda
def test_cublas_keeps_its_workspace_out_of_a_region(run_python):
    run_python("""
        import torch
        from tests.support import *
        from tms_integrations import torch_memory_saver as saver

        x = torch.ones(64, 64).cuda()
        with saver.region("a"):
            torch.addmm(x[0], x, x), x @ x
        saver.pause("a")
        assert saver.stats()["a"].size_bytes == 0, saver.stats()
        if real_gpu():
            assert torch.addmm(x[0], x, x).sum().item() == 65 * 64 * 64
    """)


@pytest.mark.cuda
@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_expandable_segments_do_not_keep_memory_from_pausing(run_python, variable):
    code = """
        from tests.support import *
        from tms_integrations import torch_memory_saver as saver

        data = noise(30 * MiB)
        ordinary, tensor = data.cuda(), place(saver, "a", "cuda", data)
        assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        saver.pause("a")
        assert not is_mapped(tensor) and holds(ordinary, data)
        saver.resume("a")
        assert holds(tensor, data)
    """
    run_python(code, {variable: "expandable_segments:True"})


@pytest.mark.cuda
def test_the_stream_ordered_allocator_is_refused(run_python):
    code = """
        import pytest
        from tms_integrations import MemorySaverError, torch_memory_saver as saver

        with pytest.raises(MemorySaverError, match="cudaMallocAsync"), saver.region("a"):
            pass
    """
    run_python(code, {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})


def test_the_cpu_backend_packs_more_tensors_than_a_process_may_have_mappings(saver, tag):
    with region(saver, tag, "cpu"):
        tensors = [torch.full((16,), index) for index in range(70_000)]
    saver.pause(tag)
    saver.resume(tag)
    assert torch.equal(torch.stack(tensors)[:, -1], torch.arange(70_000))


@pytest.mark.cuda
def test_reading_a_pool_costs_its_id_no_reference():
    pool_id = (0, int("123456"))
    before = sys.getrefcount(pool_id[1])
    torch.cuda.init()
    assert allocator.segments(pool_id) == []
    after = sys.getrefcount(pool_id[1])
    assert after >= before
