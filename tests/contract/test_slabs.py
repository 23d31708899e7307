"""Small segments share slabs: few driver calls, little waste, and memory still goes back."""

import pytest
import torch

from tests.support import MiB, holds, noise, region

pytestmark = pytest.mark.cuda


def many(saver, tag, count, nbytes, keep="none"):
    with region(saver, tag, "cuda", keep):
        return [torch.empty(nbytes, dtype=torch.uint8, device="cuda") for _ in range(count)]


@pytest.mark.fake
def test_4000_small_tensors_cycle_in_few_driver_calls(saver, tag, fake):
    tensors = many(saver, tag, 4000, MiB)
    saver.pause(tag)
    saver.resume(tag)  # which joins the slabs that grew one by one
    with fake.recording() as calls:
        saver.pause(tag)
        saver.resume(tag)
    assert 0 < calls.count("cuMemMap") <= len(tensors) / 50
    assert sum(call.startswith("cuMem") for call in calls) <= len(tensors) / 10


@pytest.mark.parametrize(("count", "mebibytes"), [(1, 1), (9, 1), (700, 1), (40, 12), (30, 22)])
def test_slabs_waste_little(saver, tag, count, mebibytes):
    tensors = many(saver, tag, count, mebibytes * MiB)
    needed = sum(tensor.nbytes for tensor in tensors)
    assert needed <= saver.stats()[tag].device_bytes <= 1.25 * needed + 8 * MiB


def test_freed_tensors_leave_their_slabs_and_the_others_stay_intact(saver, tag):
    tensors = many(saver, tag, 600, MiB, keep="host")[::50]
    data = [noise(MiB, seed) for seed in range(len(tensors))]
    for tensor, one in zip(tensors, data, strict=True):
        tensor.copy_(one)
    del tensor
    saver.pause(tag)
    assert saver.stats()[tag].last_move_bytes <= 2 * MiB * len(tensors)
    saver.resume(tag)
    assert saver.stats()[tag].device_bytes <= 200 * MiB
    assert all(map(holds, tensors, data))
    tensors.clear()
    saver.pause(tag)
    saver.resume(tag)
    assert saver.stats()[tag].device_bytes == 0


def test_new_tensors_may_take_the_place_of_freed_ones_between_cycles(saver, tag):
    live = {}
    for turn in range(6):
        for index, tensor in enumerate(many(saver, tag, 4, 12 * MiB, keep="host")):
            data = noise(12 * MiB, seed=turn % 2 * 4 + index)
            live[turn, index] = tensor.copy_(data), data
        live = dict(list(live.items())[::2])
        saver.pause(tag)
        saver.resume(tag)
        assert all(holds(*pair) for pair in live.values())
