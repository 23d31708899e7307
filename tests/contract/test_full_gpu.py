"""Sharing the GPU with another process."""

import re
import threading

import pytest
import torch

from tests.support import (
    GiB,
    MiB,
    allocate,
    holds,
    is_mapped,
    noise,
    place,
    real_gpu,
    settle,
    used_bytes,
    weights,
)
from tms_integrations import OutOfMemoryError

pytestmark = [pytest.mark.cuda, pytest.mark.exclusive]
PIECE = 64 * MiB


@pytest.fixture
def pieces(saver, tag):
    """Tensors of 4 GiB in all on a real GPU, and what each holds."""
    data = torch.cat([weights(PIECE // 4), noise(PIECE * 3 // 4)])
    return [place(saver, tag, "cuda", data) for _ in range(64 if real_gpu() else 3)], data


def all_hold(tensors, data):
    if real_gpu():
        expected = data.cuda()
        return all(torch.equal(tensor, expected) for tensor in tensors)
    return all(holds(tensor, data) for tensor in tensors)


def test_a_resume_on_a_full_gpu_changes_nothing_and_can_be_retried(saver, tag, pieces, neighbour):
    tensors, data = pieces
    saver.pause(tag)
    neighbour.fill(leave=len(tensors) * PIECE // 2)
    before = used_bytes("cuda")
    with pytest.raises(OutOfMemoryError, match=tag) as caught:
        saver.resume(tag)
    message = str(caught.value)
    assert len(re.findall(r"\d [KMG]iB", message)) >= 2 and "free" in message
    assert used_bytes("cuda") <= before and not any(map(is_mapped, tensors))
    stats = saver.stats()[tag]
    assert (stats.state, stats.device_bytes, stats.failures) == ("paused", 0, 1)
    neighbour.drop()
    saver.resume(tag)
    assert all_hold(tensors, data)


def test_a_resume_with_a_timeout_waits_for_the_neighbour(saver, tag, pieces, neighbour):
    tensors, data = pieces
    saver.pause(tag)
    neighbour.fill()
    with pytest.raises(OutOfMemoryError):
        saver.resume(tag, timeout=0.1)
    leaving = threading.Timer(0.3, neighbour.drop)
    leaving.start()
    saver.resume(tag, timeout=60)
    leaving.join()
    assert all_hold(tensors, data)


def test_resuming_every_tag_is_all_or_nothing(saver, new_tag, neighbour):
    saver.resume()
    tags = new_tag(), new_tag()
    tensors = [allocate(saver, tag, "cuda", 4 * PIECE, keep="none") for tag in tags]
    for tag in tags:
        saver.pause(tag)
    neighbour.fill(leave=6 * PIECE)
    with pytest.raises(OutOfMemoryError):
        saver.resume()
    assert not any(map(is_mapped, tensors))
    neighbour.drop()
    saver.resume()
    assert all(map(is_mapped, tensors))


def test_a_resume_may_use_what_torch_had_cached(saver, tag, neighbour):
    tensor = allocate(saver, tag, "cuda", PIECE, keep="none")
    saver.pause(tag)
    torch.empty(4 * PIECE, dtype=torch.uint8, device="cuda")
    neighbour.fill()
    saver.resume(tag)
    assert is_mapped(tensor)


def test_a_neighbour_gets_the_memory_the_moment_pause_returns(saver, tag, neighbour):
    size = GiB if real_gpu() else 4 * MiB
    tensor = allocate(saver, tag, "cuda", size, keep="none")
    settle()
    neighbour.fill(leave=size // 4)
    for _ in range(100):
        assert not neighbour.take(size)
        saver.pause(tag)
        assert neighbour.take(size)
        neighbour.drop(last=1)
        saver.resume(tag)
    assert is_mapped(tensor)


@pytest.mark.parametrize("keep", ["host", "disk"])
def test_a_completely_full_gpu_can_be_paused_packed_and_resumed(saver, tag, neighbour, keep):
    data = weights(PIECE)
    tensor = place(saver, tag, "cuda", data, keep)
    settle()
    neighbour.fill()
    before = used_bytes("cuda")
    saver.pause(tag)
    assert saver.stats()[tag].last_move_bytes < 0.75 * PIECE
    assert before - used_bytes("cuda") >= PIECE - (2 * MiB if real_gpu() else 0)
    saver.resume(tag)
    assert holds(tensor, data)


def test_our_figures_ignore_what_a_neighbour_takes_during_the_pause(saver, tag, neighbour):
    tensor = place(saver, tag, "cuda", noise(PIECE))
    settle()
    before, taken = used_bytes("cuda"), []
    saver.pause(tag, progress=lambda done, total: taken or taken.append(neighbour.take(GiB)))
    assert taken == [True] and used_bytes("cuda") > before
    stats = saver.stats()[tag]
    assert (stats.device_bytes, stats.size_bytes) == (0, tensor.nbytes)
    assert stats.host_bytes == stats.last_move_bytes == tensor.nbytes


def test_an_allocation_that_does_not_fit_is_torchs_usual_error(saver, tag, neighbour):
    data = noise(MiB)
    neighbour.fill(leave=8 * PIECE)
    with pytest.raises(torch.OutOfMemoryError):
        allocate(saver, tag, "cuda", 64 * GiB)
    tensor = place(saver, tag, "cuda", data)
    saver.pause(tag)
    saver.resume(tag)
    assert holds(tensor, data)


def test_the_margin_keeps_memory_free(saver, tag, monkeypatch):
    settle()
    monkeypatch.setattr(saver, "memory_margin_bytes", torch.cuda.mem_get_info()[0] - 8 * PIECE)
    assert is_mapped(allocate(saver, tag, "cuda", PIECE))
    with pytest.raises(torch.OutOfMemoryError):
        allocate(saver, tag, "cuda", 16 * PIECE)
    saver.memory_margin_bytes = 0
    assert is_mapped(allocate(saver, tag, "cuda", 16 * PIECE))
