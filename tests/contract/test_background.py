"""prepare and resume_async, and other threads during a move."""

import threading
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from tests import system_calls
from tests.support import MiB, allocate, holds, is_mapped, noise, place, weights
from tms_integrations import OutOfMemoryError

SIZE = 64 * MiB


def test_prepare_leaves_the_tag_active_and_later_changes_are_kept(saver, tag, device):
    tensor, newer = place(saver, tag, device, weights(SIZE)), noise(SIZE)
    handle = saver.prepare(tag)
    assert isinstance(handle, Future) and handle.result(60) is None
    assert saver.stats()[tag].state == "active" and is_mapped(tensor)
    tensor.copy_(newer)
    saver.pause(tag)
    saver.resume(tag)
    assert holds(tensor, newer)


@pytest.mark.cuda
@pytest.mark.parametrize(("keep", "backup"), [("host", None), ("none", "host")])
def test_after_prepare_the_first_pause_needs_no_more_host_memory(saver, tag, keep, backup):
    tensor = place(saver, tag, "cuda", weights(SIZE), keep)
    saver.prepare(tag, backup=backup).result(60)
    ready = saver.stats()[tag].host_bytes
    saver.pause(tag, backup=backup)
    assert 0 < saver.stats()[tag].host_bytes <= ready <= 0.8 * tensor.nbytes


@pytest.mark.fake
def test_after_prepare_the_first_pause_pins_nothing(saver, tag, fake):
    tensor = place(saver, tag, "cuda", noise(SIZE))
    saver.prepare(tag).result(60)
    with fake.recording() as calls:
        saver.pause(tag)
    assert "cuMemHostRegister" not in calls and not is_mapped(tensor)


@pytest.mark.cuda
def test_prepare_takes_nothing_for_what_the_pause_will_discard(saver, tag):
    from tms_integrations import _memory

    tensor = place(saver, tag, "cuda", noise(SIZE))
    _memory.prepare({tag: None}, discard=[(tensor.data_ptr(), SIZE // 2)]).result(60)
    assert SIZE // 2 <= saver.stats()[tag].host_bytes < 0.7 * SIZE


def test_prepare_takes_nothing_for_a_dropping_region(saver, tag, device):
    tensor = place(saver, tag, device, noise(SIZE), keep="none")
    saver.prepare(tag).result(60)
    assert saver.stats()[tag].host_bytes == 0 and is_mapped(tensor)


def test_a_pause_need_not_wait_for_the_handle_of_prepare(saver, tag, device):
    data = weights(SIZE)
    tensor = place(saver, tag, device, data)
    handles = [saver.prepare(tag)]
    saver.pause(tag)
    handles.append(saver.prepare(tag))
    saver.resume(tag)
    assert [handle.result(60) for handle in handles] == [None, None] and holds(tensor, data)


def test_resume_async_restores_several_tags(saver, new_tag, device):
    tags, data = [new_tag() for _ in range(3)], weights(8 * MiB)
    tensors = [place(saver, tag, device, data) for tag in tags]
    for tag in tags:
        saver.pause(tag)
    handles = [saver.resume_async(tag) for tag in tags * 2]
    assert [handle.result(60) for handle in handles] == [None] * 6
    assert all(holds(tensor, data) for tensor in tensors)
    assert [saver.stats()[tag].resumes for tag in tags] == [1, 1, 1]


def test_resume_after_resume_async_returns_only_when_the_data_is_there(saver, tag, device):
    data = weights(SIZE)
    tensor = place(saver, tag, device, data)
    saver.pause(tag)
    handle = saver.resume_async(tag)
    saver.resume(tag)
    assert holds(tensor, data) and handle.result(60) is None


def test_a_pause_after_resume_async_takes_effect_after_it(saver, tag, device):
    tensor = place(saver, tag, device, noise(8 * MiB))
    for _ in range(10):
        saver.pause(tag)
        handle = saver.resume_async(tag)
        saver.pause(tag)
        handle.result(60)
        assert saver.stats()[tag].state == "paused" and not is_mapped(tensor)


@pytest.mark.cuda
@pytest.mark.exclusive
def test_the_handle_carries_the_error(saver, tag, neighbour):
    tensor = allocate(saver, tag, "cuda", SIZE, keep="none")
    saver.pause(tag)
    neighbour.fill()
    assert isinstance(saver.resume_async(tag).exception(60), OutOfMemoryError)
    neighbour.drop()
    saver.resume_async(tag).result(60)
    assert is_mapped(tensor)


@pytest.mark.cuda
@pytest.mark.exclusive
def test_a_waiting_resume_gets_the_memory_that_our_own_pause_frees(saver, new_tag, neighbour):
    waiting, other, data = new_tag(), new_tag(), noise(SIZE)
    tensor = place(saver, waiting, "cuda", data)
    saver.pause(waiting)
    blocker = allocate(saver, other, "cuda", 4 * SIZE, keep="none")
    neighbour.fill()
    handle = saver.resume_async(waiting, timeout=60)
    with pytest.raises(futures.TimeoutError):
        handle.result(0.2)
    saver.pause(other)
    handle.result(60)
    assert holds(tensor, data) and not is_mapped(blocker)
    neighbour.drop()


def test_one_tag_arrives_while_another_is_leaving(saver, new_tag, device):
    leaving, arriving, data = new_tag(), new_tag(), noise(4 * MiB)
    tensors = place(saver, leaving, device, data, "disk"), place(saver, arriving, device, data)
    saver.pause(arriving)
    writing, arrived = threading.Event(), threading.Event()

    def slow_write(real, *arguments):
        writing.set()
        arrived.wait(60)
        return real(*arguments)

    with system_calls.intercepted("pwrite", slow_write), ThreadPoolExecutor() as pool:
        pause = pool.submit(saver.pause, leaving)
        assert writing.wait(60)
        try:
            pool.submit(saver.resume, arriving).result(30)
            assert not pause.done()
        finally:
            arrived.set()
    pause.result()
    saver.resume(leaving)
    assert all(holds(tensor, data) for tensor in tensors)


def test_threads_may_pause_and_resume_their_own_tags_at_once(saver, new_tag, device):
    tags, together = [new_tag() for _ in range(4)], threading.Barrier(4, timeout=60)

    def work(seed):
        together.wait()
        for turn in range(5):
            data = noise(3 * MiB, seed * 10 + turn)
            tensor = place(saver, tags[seed], device, data)
            saver.pause(tags[seed])
            saver.resume(tags[seed])
            assert holds(tensor, data)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_threads_that_pause_one_tag_at_once_pause_it_once(saver, tag, device):
    data = noise(16 * MiB)
    tensor = place(saver, tag, device, data)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(saver.pause, [tag] * 4))
        list(pool.map(saver.resume, [tag] * 4))
    assert holds(tensor, data)
    assert (saver.stats()[tag].pauses, saver.stats()[tag].resumes) == (1, 1)


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("verb", ["prepare", "resume_async"])
def test_ctrl_c_while_the_thread_starts_leaves_the_tag_usable(
    saver, tag, monkeypatch, verb, started
):
    data, start = noise(MiB), threading.Thread.start
    tensor = place(saver, tag, "cpu", data)
    if verb == "resume_async":
        saver.pause(tag)

    def interrupted(thread):
        if started:
            start(thread)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted)
        getattr(saver, verb)(tag)
    saver.pause(tag)
    saver.resume(tag)
    assert holds(tensor, data)
