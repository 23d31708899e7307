"""get_cpu_backup: reading a paused tensor."""

import pytest
import torch

from tests.support import MiB, holds, is_mapped, noise, place, settle, weights, zeros


@pytest.mark.parametrize("zero_copy", [False, True])
@pytest.mark.parametrize("keep", ["host", "disk"])
def test_it_gives_true_values_however_the_chunks_are_stored(saver, tag, device, keep, zero_copy):
    data = torch.cat([weights(4 * MiB), zeros(4 * MiB), noise(3 * MiB + 5)])
    tensor = place(saver, tag, device, data, keep)
    saver.pause(tag)
    backup = saver.get_cpu_backup(tensor, zero_copy=zero_copy)
    assert backup.device.type == "cpu" and holds(backup, data)
    assert not is_mapped(tensor)


VIEWS = {
    "whole": lambda t: t,
    "transposed": lambda t: t.T,
    "across chunks": lambda t: t[1000:1100, 3:700:7],
    "one value": lambda t: t[2047, 1023],
    "expanded": lambda t: t[5].expand(3, -1),
    "empty": lambda t: t[5:5],
}


@pytest.mark.parametrize("pack", ["0", "1"])
@pytest.mark.parametrize("zero_copy", [False, True])
def test_views_keep_their_shape_and_dtype(saver, tag, device, zero_copy, pack, monkeypatch):
    monkeypatch.setenv("TMS_PACK", pack)
    data = weights(4 * MiB).view(torch.bfloat16).view(2048, 1024)
    tensor = place(saver, tag, device, data)
    views = {name: view(tensor) for name, view in VIEWS.items()}
    saver.pause(tag)
    for name, view in views.items():
        backup, expected = saver.get_cpu_backup(view, zero_copy=zero_copy), VIEWS[name](data)
        assert backup.dtype == expected.dtype and torch.equal(backup, expected), name


def test_a_copy_is_the_callers_own(saver, tag, device):
    data = noise(MiB)
    tensor = place(saver, tag, device, data)
    saver.pause(tag)
    saver.get_cpu_backup(tensor).zero_()
    saver.resume(tag)
    assert holds(tensor, data)


def test_there_is_none_while_active_or_after_a_drop(saver, tag, device):
    tensor = place(saver, tag, device, noise(MiB))
    assert saver.get_cpu_backup(tensor) is None
    saver.pause(tag)
    saver.resume(tag)
    assert saver.get_cpu_backup(tensor) is None
    saver.pause(tag, backup="none")
    assert saver.get_cpu_backup(tensor) is None


def test_unmanaged_memory_and_other_things_are_refused(saver, device):
    with pytest.raises(ValueError, match="region"):
        saver.get_cpu_backup(torch.empty(100, device=device))
    with pytest.raises(TypeError, match=r"[Tt]ensor"):
        saver.get_cpu_backup([1, 2])


@pytest.mark.cuda
def test_a_view_is_stable_and_follows_each_pause(saver, tag, monkeypatch):
    monkeypatch.setenv("TMS_PACK", "0")
    tensor, addresses = place(saver, tag, "cuda", noise(6 * MiB)), set()
    for data in noise(6 * MiB, seed=1), zeros(6 * MiB), weights(6 * MiB):
        tensor.copy_(data)
        saver.pause(tag)
        views = [saver.get_cpu_backup(tensor, zero_copy=True) for _ in range(2)]
        assert holds(views[0], data)
        addresses |= {view.data_ptr() for view in views}
        saver.resume(tag)
    assert len(addresses) == 1


@pytest.mark.cuda
def test_a_view_outlives_its_backup_and_its_tensor(saver, tag, monkeypatch):
    monkeypatch.setenv("TMS_PACK", "0")
    monkeypatch.setenv("TMS_RETAIN_CPU_BACKUP", "0")
    data = noise(6 * MiB)
    tensor = place(saver, tag, "cuda", data)
    saver.pause(tag)
    part = saver.get_cpu_backup(tensor, zero_copy=True)[MiB:]
    saver.resume(tag)
    del tensor
    saver.pause(tag)
    settle()
    assert holds(part, data[MiB:])


@pytest.mark.cuda
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_view_of_any_part_can_be_uploaded(saver, tag, monkeypatch, non_blocking):
    monkeypatch.setenv("TMS_PACK", "0")
    data = noise(150 * MiB)  # pinned in three parts
    tensor, views = place(saver, tag, "cuda", data), []
    for _ in range(2):
        saver.pause(tag)
        for part in slice(0, MiB), slice(60 * MiB, 70 * MiB), slice(None):
            views.append((saver.get_cpu_backup(tensor[part], zero_copy=True), data[part]))
        for view, expected in views:
            assert view.is_pinned() and holds(view.to("cuda", non_blocking=non_blocking), expected)
        saver.resume(tag)
        assert holds(tensor, data)


@pytest.mark.cuda
@pytest.mark.parametrize("mebibytes", [22, 100])
def test_a_view_keeps_its_values_when_its_tensor_is_freed(saver, tag, monkeypatch, mebibytes):
    monkeypatch.setenv("TMS_PACK", "0")
    data = noise(mebibytes * MiB)
    tensors = [place(saver, tag, "cuda", data) for _ in range(5)]
    saver.pause(tag)
    views = [saver.get_cpu_backup(tensor, zero_copy=True) for tensor in tensors[1:]]
    del tensors[1:]
    settle()
    assert all(holds(view, data) for view in views)
    saver.resume(tag)
    tensors.append(place(saver, tag, "cuda", zeros(mebibytes * MiB)))
    saver.pause(tag)
    saver.resume(tag)
    assert all(holds(one, data) for one in [*views, tensors[0]])
