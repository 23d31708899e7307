"""Memory that no tensor uses never makes an allocation or a resume fail."""

import contextlib
import gc
import threading

import pytest
import torch

from tests.support import MiB, allocate, holds, is_mapped, noise, place, region, settle
from tms_integrations import OutOfMemoryError

pytestmark = [pytest.mark.cuda, pytest.mark.exclusive]
ROOM = 512


def block(mebibytes):
    return torch.empty(mebibytes * MiB, dtype=torch.uint8, device="cuda")


@pytest.fixture
def small_gpu(saver, new_tag, neighbour):
    """Leaves ROOM MiB free."""
    saver.graph_pool(new_tag())  # which loads kernels, and makes cuBLAS's workspaces
    neighbour.fill(leave=ROOM * MiB)


@contextlib.contextmanager
def region_on_another_thread(saver, tag):
    """Yields a list. Afterwards it holds one tensor from the region's start, one from its end."""
    entered, done, tensors = threading.Event(), threading.Event(), []

    def work():
        with region(saver, tag, "cuda"):
            tensors.append(block(1))
            entered.set()
            done.wait(60)
            tensors.append(block(1))

    thread = threading.Thread(target=work)
    thread.start()
    assert entered.wait(60)
    try:
        yield tensors
    finally:
        done.set()
        thread.join()


@pytest.fixture(params=["alone", "beside another thread's region"])
def company(request, saver, new_tag):
    if request.param == "alone":
        yield
        return
    tag = new_tag()
    with region_on_another_thread(saver, tag) as tensors:
        yield
    saver.pause(tag)
    assert len(tensors) == 2 and not any(map(is_mapped, tensors))


def test_layers_are_replaced_by_larger_ones_in_one_region(saver, tag, small_gpu, company):
    data = noise(1000)
    with region(saver, tag, "cuda"):
        norm = data.cuda()
        layers = [block(40) for _ in range(8)]
        for size in 44, 48:
            for index in range(8):
                layers[index] = block(size)
    saver.pause(tag)
    assert not any(map(is_mapped, layers))
    saver.resume(tag)
    assert holds(norm, data) and saver.stats()[tag].device_bytes <= (8 * 48 + 8) * MiB


PLACES = ["a tag", "another tag", "no tag", "disable()"]


@pytest.mark.parametrize("second", PLACES)
@pytest.mark.parametrize("first", ["a tag", "no tag", "disable()"])
def test_what_dies_in_one_place_is_there_for_another(
    saver, new_tag, small_gpu, company, first, second
):
    tags = {"a tag": new_tag(), "another tag": new_tag()}

    def inside(where):
        if where in tags:
            return region(saver, tags[where], "cuda", "none")
        return saver.disable() if where == "disable()" else contextlib.nullcontext()

    with inside(first):
        doomed = block(300)
    del doomed
    with inside(second):
        tensor = block(340)
    for where, tag in tags.items():
        with inside(where):
            pass
        saver.pause(tag)
    assert is_mapped(tensor) == (second not in tags)


@pytest.mark.parametrize("empty_cache", ["torch.cuda", "torch.accelerator"])
@pytest.mark.parametrize("still_open", [False, True])
def test_empty_cache_frees_a_tags_dead_memory(saver, tag, empty_cache, still_open):
    with contextlib.ExitStack() as stack:
        stack.enter_context(region(saver, tag, "cuda"))
        live, doomed = block(1), block(100)
        if not still_open:
            stack.close()
        del doomed
        eval(empty_cache).empty_cache()
        assert saver.stats()[tag].device_bytes <= 4 * MiB
        later = block(1)
    saver.pause(tag)
    assert not is_mapped(live) and is_mapped(later) != still_open


def test_threads_repack_at_the_same_time(saver, new_tag, small_gpu):
    tags, layers = [new_tag(), new_tag()], {}

    def work(tag):
        with region(saver, tag, "cuda", "none"):
            for size in range(34, 100, 2):
                layers[tag] = block(size)

    threads = [threading.Thread(target=work, args=(tag,)) for tag in tags]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    for tag in tags:
        assert layers[tag].nbytes == 98 * MiB and is_mapped(layers[tag])
        saver.pause(tag)
        assert not is_mapped(layers[tag])


@pytest.mark.parametrize("in_a_region", [True, False])
def test_another_thread_cannot_spoil_the_room_that_a_reclaim_has_made(
    saver, new_tag, small_gpu, monkeypatch, in_a_region
):
    from tms_integrations._native import shim

    entered, reclaimed, retry = threading.Event(), threading.Event(), shim.retry

    def leave_dead_memory():
        with region(saver, new_tag(), "cuda") if in_a_region else contextlib.nullcontext():
            entered.set()
            reclaimed.wait(60)
            with contextlib.suppress(torch.OutOfMemoryError):  # if it came second
                block(300)

    def retry_after_the_other_thread(allocation):
        if not reclaimed.is_set():
            reclaimed.set()
            other.join(0.5 if in_a_region else 60)  # in a region, it is made to wait for us
        return retry(allocation)

    other = threading.Thread(target=leave_dead_memory)
    other.start()
    assert entered.wait(60)
    monkeypatch.setattr(shim, "retry", retry_after_the_other_thread)
    allocate(saver, new_tag(), "cuda", 300 * MiB)
    tensor = allocate(saver, new_tag(), "cuda", 340 * MiB)
    other.join()
    assert reclaimed.is_set() and is_mapped(tensor)


def test_someone_elses_pool_inside_a_region_keeps_its_tensors(saver, tag):
    pool = torch.cuda.MemPool()
    with region(saver, tag, "cuda"):
        before = block(1)
        with torch.cuda.use_mem_pool(pool):
            torch.cuda.empty_cache()
            theirs = block(1)
        after = block(1)
    saver.pause(tag)
    assert is_mapped(theirs) and not is_mapped(before) and not is_mapped(after)


def dead_in_another_tag(saver, tag):
    allocate(saver, tag, "cuda", 60 * MiB), allocate(saver, tag, "cuda", 300 * MiB)


def dead_in_a_cycle(saver, tag):
    cycle = [block(300)]
    cycle.append(cycle)


def dead_after_use_on_another_stream(saver, tag):
    with region(saver, tag, "cuda"):
        block(300).record_stream(torch.cuda.Stream())


def dead_in_a_shared_graph_pool(saver, tag):
    with torch.cuda.graph(torch.cuda.CUDAGraph(), pool=saver.graph_pool(tag)):
        block(300)[:1].copy_(block(1)[:1])


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    "leave",
    [
        lambda saver, tag: block(300),
        dead_in_another_tag,
        dead_in_a_cycle,
        dead_after_use_on_another_stream,
        dead_in_a_shared_graph_pool,
    ],
)
def test_a_resume_takes_back_all_that_torch_can_give(
    saver, new_tag, small_gpu, company, leave, background
):
    tag = new_tag()
    tensor = allocate(saver, tag, "cuda", 300 * MiB, keep="none")
    saver.pause(tag)
    leave(saver, new_tag())
    saver.resume_async(tag).result(60) if background else saver.resume(tag)
    assert is_mapped(tensor)


def test_a_resume_takes_back_what_died_after_its_reclaim(saver, new_tag, small_gpu, monkeypatch):
    from tms_integrations._memory import reclaim

    tag, for_resume, rounds = new_tag(), reclaim.for_resume, []

    def reclaim_and_leave_dead_memory_twice(paused):  # as another thread might
        rounds.append(for_resume(paused))
        if len(rounds) <= 2:
            dead_in_a_cycle(saver, None)
        return rounds[-1]

    tensor = allocate(saver, tag, "cuda", 300 * MiB, keep="none")
    saver.pause(tag)
    monkeypatch.setattr(reclaim, "for_resume", reclaim_and_leave_dead_memory_twice)
    gc.disable()
    try:
        dead_in_a_cycle(saver, None)
        saver.resume(tag)
    finally:
        gc.enable()
    assert is_mapped(tensor) and len(rounds) == 3


def test_a_shared_graph_pool_that_was_reclaimed_still_belongs_to_its_tag(saver, tag, small_gpu):
    handle, graph = saver.graph_pool(tag), torch.cuda.CUDAGraph()
    dead_in_a_shared_graph_pool(saver, tag)
    source = block(300)
    with torch.cuda.graph(graph, pool=handle):
        output = source[:100].clone()
    saver.pause(tag)
    assert not is_mapped(output)


def test_room_beside_a_small_tensor_is_not_mapped_again(saver, tag, small_gpu):
    data = noise(4 * MiB)
    with region(saver, tag, "cuda"):
        block(300)
        small = data.cuda()  # it lands in the dead block
    saver.pause(tag)
    other = block(400)
    saver.resume(tag)
    assert holds(small, data) and is_mapped(other)


@pytest.mark.parametrize("with_garbage", [False, True])
def test_small_tensors_from_many_cycles_share_memory(saver, tag, with_garbage):
    data, tensors = [noise(1024, seed) for seed in range(200)], []
    for one in data:
        tensors.append(place(saver, tag, "cuda", one))
        if with_garbage:
            allocate(saver, tag, "cuda", 3 * MiB)
        saver.pause(tag)
        saver.resume(tag)
    assert saver.stats()[tag].device_bytes <= 4 * MiB and all(map(holds, tensors, data))


def test_small_tensors_from_many_disable_blocks_share_memory(saver):
    settle()
    before, tensors = saver.stats().untagged_bytes, []
    for _ in range(100):
        with saver.disable():
            tensors.append(torch.empty(1024, device="cuda"))
            block(3)
    assert saver.stats().untagged_bytes - before <= 24 * MiB


@pytest.mark.parametrize("wanted", [3, 200])
def test_room_is_made_although_the_driver_withholds_what_it_calls_free(run_python, wanted):
    """In a process of its own, because live memory is moved only where there is one thread."""
    code = f"""
        import torch
        from tests import neighbour
        from tests.support import MiB, holds, noise
        from tms_integrations import torch_memory_saver as saver

        data, other = noise(24 * MiB), neighbour.start()
        with saver.region("stranded"):
            torch.empty(300 * MiB, dtype=torch.uint8, device="cuda")
            tensor = data.cuda()  # it lands in the dead block
        other.fill(leave=26 * MiB)
        torch.empty({wanted} * MiB, dtype=torch.uint8, device="cuda")
        assert holds(tensor, data)
        other.leave()
    """
    assert "could not free" not in run_python(code).stderr


@pytest.mark.fake
def test_a_resume_that_fails_beside_enough_free_memory_blames_the_driver(saver, tag, neighbour):
    asleep = allocate(saver, tag, "cuda", 300 * MiB, keep="none")
    saver.pause(tag)
    neighbour.fill(leave=304 * MiB)
    with pytest.raises(OutOfMemoryError, match="free, but the driver did not hand all of that out"):
        saver.resume(tag)
    neighbour.drop()
    saver.resume(tag)
    assert is_mapped(asleep)


def test_memory_that_cannot_be_freed_is_named_in_the_errors(saver, new_tag, small_gpu):
    stranded, paused = new_tag(), new_tag()
    asleep = allocate(saver, paused, "cuda", 300 * MiB, keep="none")
    saver.pause(paused)
    with region(saver, stranded, "cuda"):
        block(300)
        small = block(4)
    remedy = rf"29\d\.\d\d MiB lie unused .* tag '{stranded}': pause and resume"
    with region_on_another_thread(saver, new_tag()):  # so `small` cannot be moved
        with pytest.raises(torch.OutOfMemoryError, match=remedy):
            block(300)
        with pytest.raises(OutOfMemoryError, match=remedy):
            saver.resume(paused)
        assert is_mapped(allocate(saver, stranded, "cuda", 280 * MiB))  # its own tag can use it
        saver.pause(stranded), saver.resume(stranded), saver.resume(paused)
    assert is_mapped(small) and is_mapped(asleep)


def test_a_discard_spares_a_tensor_in_room_that_was_taken_back(saver, tag):
    from tms_integrations import _memory

    data = noise(40 * MiB)
    with region(saver, tag, "cuda"):
        block(100)
        parameter = block(8)
    torch.cuda.empty_cache()
    buffer = place(saver, tag, "cuda", data)
    assert 0 < buffer.data_ptr() - parameter.data_ptr() < 100 * MiB
    _memory.pause({tag: "host"}, discard=_memory.discardable_ranges(tag, {parameter.data_ptr()}))
    assert saver.get_cpu_backup(parameter) is None
    saver.resume(tag)
    assert holds(buffer, data)
