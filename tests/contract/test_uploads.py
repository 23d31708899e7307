"""Reading paused tensors on their GPU, as a push does."""

import contextlib
import threading

import pytest
import torch

from tests.support import MiB, holds, is_mapped, noise, place, settle, weights, zeros
from tests.system_calls import intercepted
from tms_integrations import _memory
from tms_integrations._memory import uploads

pytestmark = pytest.mark.cuda


@pytest.fixture
def uploader(monkeypatch):
    monkeypatch.setattr(uploads, "_BATCH_CHUNKS", 6)
    with contextlib.closing(_memory.Uploader()) as made:
        yield made


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("how", ["TMS_PACK=1", "TMS_PACK=0", "TMS_PIN=0", "TMS_HOST_LIMIT=16M"])
def test_values_are_true_however_they_are_stored(saver, tag, uploader, monkeypatch, how, planned):
    monkeypatch.setenv(*how.split("="))
    mixed = torch.cat([weights(4 * MiB), zeros(4 * MiB), noise(3 * MiB + 5)])
    data = [noise(100, seed) for seed in range(3)] + [mixed, torch.randn(MiB), noise(70 * MiB)]
    tensors = [place(saver, tag, "cuda", one) for one in data]
    pairs = [*zip(tensors, data, strict=True), (tensors[3][5 * MiB + 1 :], mixed[5 * MiB + 1 :])]
    pairs += [pairs[0], pairs[0], pairs[4]]  # tied weights come more than once
    saver.pause(tag)
    settle()
    before = torch.cuda.memory_reserved()
    uploader.plan([tensor for tensor, _ in pairs] * planned)
    for tensor, expected in pairs:
        assert holds(uploader.read(tensor), expected)
    uploader.close()
    assert not any(map(is_mapped, tensors)) and torch.cuda.memory_reserved() == before


def test_there_are_none_for_an_active_tensor_or_after_a_drop(saver, new_tag, uploader):
    active, dropped = new_tag(), new_tag()
    tensors = [place(saver, tag, "cuda", noise(MiB)) for tag in (active, dropped)]
    saver.pause(active)
    saver.resume(active)  # its backup is retained, and may be out of date
    saver.pause(dropped, backup="none")
    uploader.plan(tensors)
    assert [uploader.read(tensor) for tensor in tensors] == [None, None]


def test_the_stats_do_not_wait_for_an_upload(saver, tag, uploader):
    data, reading, has_stats, in_time = noise(MiB), threading.Event(), threading.Event(), []
    tensor = place(saver, tag, "cuda", data, keep="disk")
    saver.pause(tag)

    def read(real, *arguments):
        reading.set()
        in_time.append(has_stats.wait(30))
        return real(*arguments)

    with intercepted("pread", read):
        uploader.plan([tensor])
        assert reading.wait(30) and saver.stats()[tag].state == "paused"
        has_stats.set()
        assert holds(uploader.read(tensor), data) and all(in_time)


@pytest.mark.exclusive
def test_a_full_gpu_is_left_alone(saver, tag, uploader, neighbour):
    tensor = place(saver, tag, "cuda", noise(MiB))
    saver.pause(tag)
    neighbour.fill(leave=300 * MiB)
    uploader.plan([tensor])
    assert uploader.read(tensor) is None
