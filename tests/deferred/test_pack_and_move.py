"""`held.pack()` and `held.move()` in one process."""

import contextlib
import gc
import itertools
import os
import resource
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support import free_bytes_after_reclaiming
from tms_integrations import (
    BackupError,
    MemorySaverError,
    OutOfMemoryError,
    PausedMemoryError,
    deferred,
)
from tms_integrations._deferred import storages

MIB = 1 << 20


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMS_DISK_BACKUP_DIR", str(tmp_path))
    return tmp_path


def open_files(folder):
    """The packs have no names: find them among this process's descriptors."""
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith(f"{folder}/"):
                found.append(link)
    return found


def noise(nbytes):
    return torch.randint(256, (nbytes,), dtype=torch.uint8)


def hold(*values):
    with deferred() as held:
        return held, *[value.cuda() for value in values]


@pytest.mark.parametrize("packed", [True, False])
def test_same_objects_get_real_pausable_memory(saver, tag, device, packed):
    values = [noise(size) for size in (0, 1, 6912, 2 * MIB + 1, 9 * MIB)]
    held, *tensors = hold(*values)
    if packed:
        held.pack()
    held.move(tag=tag, enable_cpu_backup=True, device="cpu" if device == "cpu" else None)
    assert saver.stats()[tag].size_bytes >= 11 * MIB
    saver.pause(tag)
    assert saver.stats()[tag].device_bytes == 0
    saver.resume(tag)
    for tensor, value in zip(tensors, values, strict=True):
        assert type(tensor) is torch.Tensor
        assert tensor.untyped_storage().device.type == device
        assert torch.equal(tensor.cpu(), value)


def test_ties_views_strides_and_flags_survive(tag, device):
    values = torch.arange(24.0).view(4, 6)
    with deferred() as held:
        embedding, head = nn.Embedding(4, 6, device="cuda"), nn.Linear(6, 4, device="cuda")
        head.weight = weight = embedding.weight
        head.bias.requires_grad_(False)
        weight.data.copy_(values)
        weight.note = "mine"
        views = [weight.detach().t()[1::2], weight.detach()[2].expand(3, 6)]
        as_integers = weight.detach().view(torch.int32)
        conjugate = torch.tensor([1 + 2j], device="cuda").conj()
        orphan = torch.arange(10, device="cuda")[7:]
        with torch.inference_mode():
            inferred = torch.ones(2, device="cuda")
    late = nn.Parameter(weight.detach()[1])
    geometry = [(view.shape, view.stride(), view.storage_offset()) for view in views]
    held.pack()
    state = head.state_dict()
    held.move(tag=tag, device=device)

    assert head.weight is embedding.weight is weight
    assert type(weight) is type(late) is nn.Parameter
    assert (weight.requires_grad, head.bias.requires_grad, weight.note) == (True, False, "mine")
    assert [(view.shape, view.stride(), view.storage_offset()) for view in views] == geometry
    sharers = [weight, late, as_integers, state["weight"], *views]
    assert len({tensor.untyped_storage().data_ptr() for tensor in sharers}) == 1
    assert torch.equal(as_integers.cpu(), values.view(torch.int32))
    assert conjugate.is_conj() and conjugate.conj().tolist() == [1 + 2j]
    assert orphan.tolist() == [7, 8, 9] and orphan._base.device.type == device
    assert inferred.is_inference() and not weight.is_inference()


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_training_goes_on_after_the_move(tag, target):
    with deferred() as held:
        weight = nn.Parameter(torch.ones(2, 3, device="cuda"))
        column = weight[:, 1]
        weight.grad = torch.ones_like(weight)
        optimizer = torch.optim.SGD([weight], lr=1)
    held.pack()
    held.move(tag=tag, device=target)
    (column * 2).sum().backward()
    optimizer.step()
    assert weight.tolist() == [[0, -2, 0]] * 2
    assert column.tolist() == [-2, -2]


def test_each_storage_is_written_once_with_progress(tag, folder):
    held, tensor = hold(noise(8 * MIB))
    views = [tensor[i:] for i in range(10)]
    packing, moving = [], []
    held.pack(progress=lambda *seen: packing.append(seen))
    held.pack()
    (file,) = open_files(folder)
    assert 8 * MIB <= file.stat().st_size < 16 * MIB
    assert list(folder.iterdir()) == []
    held.move(tag=tag, device="cpu", progress=lambda *seen: moving.append(seen))
    for seen in (packing, moving):
        assert seen == sorted(seen) and seen[-1] == (8 * MIB, 8 * MIB)
    assert views[9].data_ptr() == tensor.data_ptr() + 9
    assert open_files(folder) == []


def test_pack_frees_the_ram(run_python):
    run_python("""
        import psutil, torch
        from tms_integrations import deferred

        with deferred() as held:
            tensors = [torch.ones(size, device="cuda") for size in [1 << 24] * 2 + [1 << 14] * 2048]
        before = psutil.Process().memory_info().rss
        held.pack()
        freed = before - psutil.Process().memory_info().rss
        assert freed > 220 << 20, f"only {freed >> 20} of 256 MiB were freed"
    """)


@pytest.mark.parametrize("inside", [True, False])
def test_packed_tensor_describes_itself_and_refuses_work(inside):
    with contextlib.ExitStack() as block:
        held = block.enter_context(deferred())
        model = nn.Linear(3, 2).cuda()
        bias = model.bias.detach()
        held.pack()
        if not inside:
            block.close()
        weight = model.weight
        assert (weight.shape, weight.stride(), weight.dtype) == ((2, 3), (3, 1), torch.float32)
        assert weight.is_cuda and "<packed>, size=(2, 3)" in repr(weight)
        for operation, use in {
            "linear": lambda: model(bias),
            "Tensor.add": lambda: bias + 1,
            "Tensor.tolist": bias.tolist,
            "Tensor.cpu": bias.cpu,
            "Tensor.sum": weight.data.T.sum,
            "torch.cat": lambda: torch.cat([bias, bias]),
        }.items():
            with pytest.raises(PausedMemoryError, match=rf"{operation} .*packed.*move\(\)"):
                use()


def test_packs_freed_tensors_and_unpacked_ones_mix(tag, device):
    values = [noise(3 * MIB) for _ in range(3)]
    seen = []
    with deferred() as held:
        dropped, first = noise(MIB).cuda(), values[0].cuda()
        held.pack()
        second = values[1].cuda()
        held.pack()
        third = values[2].cuda()
        del dropped
        held.move(tag=tag, device=device, progress=lambda *bytes_: seen.append(bytes_))
        assert first.untyped_storage().device.type == device
    for tensor, value in zip((first, second, third), values, strict=True):
        assert torch.equal(tensor.cpu(), value)
    assert seen == sorted(seen) and seen[-1] == (9 * MIB, 9 * MIB)


def test_blocks_are_independent_and_frozen_tensors_are_found(tag):
    (first, mine), (_, other) = hold(torch.ones(2)), hold(torch.ones(2))
    first.pack()
    assert other.tolist() == [1, 1]
    gc.freeze()
    try:
        first.move(tag=tag, device="cpu")
    finally:
        gc.unfreeze()
    assert mine.is_cpu and mine.tolist() == [1, 1] and other.is_cuda


def test_second_move_does_nothing_and_pack_after_it_is_refused(saver, tag, new_tag):
    held, tensor = hold(torch.ones(2))
    held.move(tag=tag, device="cpu")
    address, other = tensor.data_ptr(), new_tag()
    held.move(tag=other, device="cpu")
    assert tensor.data_ptr() == address and other not in saver.stats()
    with pytest.raises(MemorySaverError, match="were moved"):
        held.pack()


def test_full_disk_loses_nothing(tag, folder):
    values = noise(8 * MIB)
    held, tensor = hold(values)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 * MIB, limits[1]))
    try:
        with pytest.raises(BackupError):
            held.pack()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.equal(tensor.cpu(), values) and open_files(folder) == []
    held.pack()
    held.move(tag=tag, device="cpu")
    assert torch.equal(tensor, values)


def test_unusable_folder_loses_nothing(folder, monkeypatch):
    held, tensor = hold(torch.ones(2))
    (folder / "file").touch()
    monkeypatch.setenv("TMS_DISK_BACKUP_DIR", str(folder / "file"))
    with pytest.raises(BackupError, match="file"):
        held.pack()
    assert tensor.tolist() == [1, 1]


def test_damaged_chunk_is_an_error_and_never_wrong_weights(saver, tag, device, folder):
    def flip_a_bit():
        with open(open_files(folder)[0], "r+b") as file:
            byte = os.pread(file.fileno(), 1, 5 * MIB)[0]
            os.pwrite(file.fileno(), bytes([byte ^ 1]), 5 * MIB)
            os.fsync(file.fileno())

    values = noise(8 * MIB)
    held, tensor = hold(values)
    held.pack()
    flip_a_bit()
    with pytest.raises(BackupError, match=r"checksum|damaged"):
        held.move(tag=tag, device=device)
    assert saver.stats()[tag].device_bytes == 0
    with pytest.raises(PausedMemoryError):
        tensor.cpu()
    flip_a_bit()
    held.move(tag=tag, device=device)
    assert torch.equal(tensor.cpu(), values)


def test_interrupted_pack_and_move_can_be_repeated(tag, device):
    def interrupt(done, total):
        raise KeyboardInterrupt

    values = noise(8 * MIB)
    held, tensor = hold(values)
    with pytest.raises(KeyboardInterrupt):
        held.pack(progress=interrupt)
    assert torch.equal(tensor.cpu(), values)
    held.pack()
    with pytest.raises(KeyboardInterrupt):
        held.move(tag=tag, device=device, progress=interrupt)
    held.move(tag=tag, device=device)
    assert torch.equal(tensor.cpu(), values)


@pytest.mark.fake
def test_full_gpu_raises_and_a_retry_works(saver, tag, fake):
    values = [noise(24 * MIB) for _ in range(8)]
    held, *tensors = hold(*values)
    held.pack()
    fake.set_neighbour(free_bytes_after_reclaiming() - 150 * MIB)
    try:
        with pytest.raises(OutOfMemoryError, match=f"{192 * MIB} bytes into tag '{tag}'"):
            held.move(tag=tag)
    finally:
        fake.set_neighbour(0)
    assert saver.stats()[tag].device_bytes == 0
    held.move(tag=tag)
    assert all(torch.equal(t.cpu(), v) for t, v in zip(tensors, values, strict=True))


@pytest.mark.fake
def test_each_tensor_goes_to_the_gpu_that_it_reported(tag):
    with deferred() as held:
        tensors = [torch.full((4,), index, device=index) for index in (1, 0)]
    held.pack()
    held.move(tag=tag)
    assert [(t.untyped_storage().device.index, t.tolist()[0]) for t in tensors] == [(1, 1), (0, 0)]


def test_bad_arguments_change_nothing(saver, tag):
    held, tensor = hold(torch.ones(2))
    with pytest.raises(TypeError, match="progress"):
        held.pack(progress=True)
    held.pack()
    for device in ("meta", "gpu", -1):
        with pytest.raises(ValueError, match="device"):
            held.move(tag=tag, device=device)
    with pytest.raises(MemorySaverError, match=r"cannot move.*move\(device="):
        held.move(tag=tag, device=99)
    with pytest.raises(TypeError, match="tag"):
        held.move(tag=3, device="cpu")
    held.move(tag=tag, device="cpu")
    assert tensor.tolist() == [1, 1]


@pytest.mark.parametrize("call", ["pack", "move"])
@pytest.mark.parametrize("after", [0, 1, 2])
def test_a_call_that_is_interrupted_late_is_finished_by_the_next(tag, monkeypatch, call, after):
    values = [noise(1000), noise(2000)]
    held, first, second = hold(*values)
    view = first[10:]
    if call == "move":
        held.pack()
    set_class, calls = storages.set_deferred_class, itertools.count()

    def interrupted(tensor):
        if next(calls) == after:
            raise KeyboardInterrupt
        set_class(tensor)

    monkeypatch.setattr(storages, "set_deferred_class", interrupted)
    with pytest.raises(KeyboardInterrupt):
        held.pack() if call == "pack" else held.move(tag, device="cpu")
    held.move(tag, device="cpu")
    assert torch.equal(first, values[0]) and torch.equal(second, values[1])
    assert view.data_ptr() == first.data_ptr() + 10 and type(view) is torch.Tensor


READERS = {
    "tensor": torch.tensor,
    "asarray": lambda x: torch.asarray(x, copy=True),
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float64),
    "new_tensor": lambda x: torch.ones(1).new_tensor(x),
    "vmap": torch.vmap(torch.sin),
    "to_dlpack": torch.utils.dlpack.to_dlpack,
    "from_dlpack": torch.from_dlpack,
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("reader", READERS)
def test_no_call_reads_zeros_from_a_packed_tensor(tag, reader):
    held, tensor = hold(torch.ones(4, 4))
    held.pack()
    with pytest.raises(RuntimeError, match=r"packed.*move\(\)"):
        READERS[reader](tensor)
    held.move(tag, device="cpu")
    assert tensor.sum() == 16


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("location", ["cuda", "cuda:1", torch.device("cuda"), {"cpu": "cuda:0"}])
def test_a_checkpoint_can_be_loaded_onto_the_gpu(tag, tmp_path, location, mmap):
    values = torch.arange(8.0)
    torch.save(
        {"all": values, "part": values[2:], "p": nn.Parameter(values + 1)}, tmp_path / "x.pt"
    )
    with deferred() as held:
        loaded = torch.load(tmp_path / "x.pt", map_location=location, mmap=mmap)
        assert {one.device for one in loaded.values()} == {
            torch.device("cuda", 1 if location == "cuda:1" else 0)
        }
    held.pack()
    held.move(tag, device="cpu")
    loaded["all"] += 1
    assert torch.equal(loaded["part"], values[2:] + 1) and torch.equal(loaded["p"], values + 1)
