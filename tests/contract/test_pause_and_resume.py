"""The three verbs, on every backend."""

import pytest
import torch

from tests.support import (
    CHUNK,
    GiB,
    MiB,
    allocate,
    holds,
    is_mapped,
    kept_bytes,
    noise,
    place,
    real_gpu,
    region,
    settle,
    used_bytes,
    weights,
)
from tms_integrations import TorchMemorySaver


@pytest.mark.parametrize("keep", ["host", "disk"])
def test_kept_contents_come_back_at_the_same_address(saver, tag, device, keep):
    data = [noise(5 * MiB + 3), weights(6 * MiB), noise(100, seed=1)]
    tensors = [place(saver, tag, device, one, keep) for one in data]
    addresses = [tensor.data_ptr() for tensor in tensors]
    for _ in range(3):
        saver.pause(tag)
        assert not any(map(is_mapped, tensors))
        saver.resume(tag)
        assert [tensor.data_ptr() for tensor in tensors] == addresses
        assert all(map(holds, tensors, data))


def test_dropped_memory_is_usable_again_and_was_never_copied(saver, tag, device):
    tensor = place(saver, tag, device, noise(4 * MiB), keep="none")
    saver.pause(tag)
    assert not is_mapped(tensor)
    assert kept_bytes(saver.stats()[tag]) == saver.stats()[tag].last_move_bytes == 0
    saver.resume(tag)
    data = noise(4 * MiB, seed=1)
    assert holds(tensor.copy_(data), data)


@pytest.mark.exclusive
def test_the_system_gets_the_memory_back(saver, tag, device):
    size = 4 * GiB if real_gpu(device) else 128 * MiB
    tensor = allocate(saver, tag, device, size, keep="none").fill_(1)
    settle()
    before = used_bytes(device)
    saver.pause(tag)
    assert before - used_bytes(device) >= size - 4 * MiB
    saver.resume(tag)
    tensor.fill_(2)
    assert abs(used_bytes(device) - before) <= 8 * MiB


@pytest.mark.parametrize("keep", ["host", "disk"])
@pytest.mark.parametrize("nbytes", [0, 1, 6912, CHUNK - 1, CHUNK, CHUNK + 1, 32 * MiB + 1])
def test_any_size_survives_pause_resume_and_free(saver, tag, device, nbytes, keep):
    data = noise(nbytes)
    tensor = place(saver, tag, device, data, keep)
    saver.pause(tag)
    saver.resume(tag)
    assert holds(tensor, data)
    del tensor
    saver.pause(tag)
    saver.resume(tag)
    assert saver.stats()[tag].device_bytes == 0


def test_a_module_with_tied_weights_and_views_is_unchanged(saver, tag, device):
    def build():
        model = torch.nn.Sequential(torch.nn.Embedding(500, 64), torch.nn.Linear(64, 500))
        model[1].weight = model[0].weight
        return model

    expected = build().state_dict()
    with region(saver, tag, device):
        model = build().to(device)
    model.load_state_dict(expected)
    view = model[0].weight[100:200]
    saver.pause(tag)
    assert not any(map(is_mapped, model.parameters()))
    saver.resume(tag)
    assert all(holds(value, expected[name]) for name, value in model.state_dict().items())
    assert holds(view, expected["0.weight"][100:200])


def test_tags_are_independent(saver, new_tag, device):
    first, second = new_tag(), new_tag()
    data = noise(MiB), noise(MiB, seed=1)
    a, b = place(saver, first, device, data[0]), place(saver, second, device, data[1])
    saver.pause(first)
    assert not is_mapped(a) and holds(b, data[1])
    saver.pause(second)
    saver.resume(first)
    assert holds(a, data[0]) and not is_mapped(b)


def test_one_tag_may_mix_kept_and_dropped_regions(saver, tag, device):
    data = noise(12 * MiB)
    kept = [place(saver, tag, device, data, keep) for keep in ("host", "disk")]
    dropped = place(saver, tag, device, noise(24 * MiB), keep="none")
    saver.pause(tag)
    assert kept_bytes(saver.stats()[tag]) == 2 * data.nbytes
    saver.resume(tag)
    assert all(holds(tensor, data) for tensor in kept) and is_mapped(dropped)


@pytest.mark.parametrize("backup", ["host", "disk"])
def test_backup_keeps_a_dropping_region_once(saver, tag, device, backup):
    data = noise(4 * MiB)
    tensor = place(saver, tag, device, data, keep="none")
    saver.pause(tag, backup=backup)
    on_disk = saver.stats()[tag].disk_bytes >= data.nbytes
    assert on_disk == (backup == "disk" or device == "cpu")
    saver.resume(tag)
    assert holds(tensor, data)
    saver.pause(tag)
    assert saver.stats()[tag].undefined


def test_backup_none_drops_a_keeping_region_once(saver, tag, device):
    data = noise(4 * MiB)
    tensor = place(saver, tag, device, data)
    saver.pause(tag)
    saver.resume(tag)
    saver.pause(tag, backup="none")
    assert saver.stats()[tag].undefined and saver.stats()[tag].last_move_bytes == 0
    saver.resume(tag)
    tensor.copy_(data)
    saver.pause(tag)
    saver.resume(tag)
    assert holds(tensor, data) and not saver.stats()[tag].undefined


def test_the_backup_may_change_place_from_cycle_to_cycle(saver, tag, device):
    data = weights(8 * MiB)
    tensor = place(saver, tag, device, data)
    for cycle, backup in enumerate(["host", "disk", "disk", "host", "host", "disk"]):
        data[cycle * MiB] += 1
        tensor.copy_(data)
        saver.pause(tag, backup=backup)
        saver.resume(tag)
        assert holds(tensor, data), backup


def test_repeats_do_nothing(saver, tag, device, warned):
    data = noise(3 * MiB)
    tensor = place(saver, tag, device, data)
    saver.resume(tag)
    saver.pause(tag)
    saver.pause(tag, backup="none")
    assert not is_mapped(tensor)
    saver.resume(tag)
    assert holds(tensor, data)
    newer = noise(3 * MiB, seed=1)
    tensor.copy_(newer)
    saver.resume(tag)
    assert holds(tensor, newer)
    assert (saver.stats()[tag].pauses, saver.stats()[tag].resumes, warned()) == (1, 1, [])


def test_no_tag_means_every_tag(run_python, device):
    run_python(f"""
        import torch
        from tests.support import *
        from tms_integrations import torch_memory_saver as saver

        saver.pause(), saver.resume()
        data = noise(MiB)
        tensors = [place(saver, tag, "{device}", data) for tag in "ab"]
        with saver.region(enable_cpu_backup=True, device="{device}"):
            tensors.append(data.to("{device}", copy=True))
        saver.pause("a")
        saver.pause()
        assert {{name: tag.state for name, tag in saver.stats().items()}} == dict.fromkeys(
            ["a", "b", "default"], "paused"
        )
        assert not any(map(is_mapped, tensors))
        saver.resume("b")
        saver.resume()
        assert all(holds(tensor, data) for tensor in tensors)
    """)


def test_a_misspelt_tag_warns_once_and_lists_the_known_tags(saver, tag, device, warned):
    tensor = allocate(saver, tag, device, 100)
    misspelt = f"wieghts-{tag[::-1]}"
    saver.pause(misspelt)
    saver.pause(misspelt)
    saver.resume(misspelt)
    (message,) = warned()
    assert misspelt in message and tag in message
    assert is_mapped(tensor) and misspelt not in saver.stats()


def test_every_saver_shares_the_state_of_the_process(saver, tag, device):
    data = noise(100)
    tensor = place(TorchMemorySaver(), tag, device, data)
    saver.pause(tag)
    assert not is_mapped(tensor)
    TorchMemorySaver().resume(tag)
    assert holds(tensor, data)


@pytest.mark.cuda
def test_pause_waits_for_work_on_other_streams(saver, tag):
    final = noise(16 * MiB, seed=1)
    tensor, source = place(saver, tag, "cuda", noise(16 * MiB)), final.cuda()
    saver.pause(tag)
    saver.resume(tag)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        tensor.copy_(source)
    saver.pause(tag)
    saver.resume(tag)
    assert holds(tensor, final)


@pytest.mark.cuda
def test_any_stream_sees_the_contents_as_soon_as_resume_returns(saver, tag):
    data = weights(64 * MiB)
    tensor, stream = place(saver, tag, "cuda", data), torch.cuda.Stream()
    copy = torch.empty_like(tensor[-MiB:])
    saver.pause(tag)
    saver.resume(tag)
    with torch.cuda.stream(stream):
        copy.copy_(tensor[-MiB:])
    stream.synchronize()
    assert holds(copy, data[-MiB:])


@pytest.mark.cuda
def test_one_tag_may_span_the_cpu_and_every_gpu(saver, tag):
    places = ["cpu", *(f"cuda:{index}" for index in range(min(torch.cuda.device_count(), 2)))]
    data = [weights(4 * MiB, seed) for seed in range(len(places))]
    tensors = [place(saver, tag, where, one) for where, one in zip(places, data, strict=True)]
    saver.pause(tag)
    assert not any(map(is_mapped, tensors))
    saver.resume(tag)
    assert all(map(holds, tensors, data))
    assert torch.cuda.current_device() == 0
