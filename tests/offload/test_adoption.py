"""What offload() adopts, what it reports, and what it needs to do so."""

import gc
import weakref

import pytest
import torch
from torch import nn

from tests.neighbour import WITHHELD
from tests.offload.training import Model, with_known_state
from tests.support import GiB, MiB, holds, is_mapped, noise, place, settle
from tms_integrations import BackupError, OutOfMemoryError, PausedMemoryError, _memory, offload


def on(device, data):
    return data.to(device, copy=True)


def test_objects_ties_and_views_stay_and_addresses_change_only_once(tag, device):
    model = Model().to(device)
    model.table = on(device, noise(1000))  # neither a parameter nor a buffer
    weight, data = model.head.weight, model.head.weight.detach().to("cpu", copy=True)
    row = weight.detach()[3]
    trainer = offload(model, tag=tag)
    address = weight.data_ptr()
    for _ in range(2):
        trainer.pause()
        assert not any(map(is_mapped, [weight, row, model.shift, model.table]))
        trainer.resume()
    assert model.embedding.weight is model.head.weight is weight and type(weight) is nn.Parameter
    assert weight.data_ptr() == address and holds(weight, data) and holds(row, data[3])
    assert row.untyped_storage() is weight.untyped_storage() and holds(model.table, noise(1000))


def test_an_optimizer_brings_its_parameters_and_has_its_own_tag(saver, tag, device):
    parameter, optimizer, state, data = with_known_state(device)
    trainer = offload(optimizer, tag=tag)
    trainer.pause()
    assert not is_mapped(parameter) and not is_mapped(state)
    assert saver.stats()[f"{tag}.optimizer"].size_bytes >= state.nbytes
    assert holds(saver.get_cpu_backup(state), data)


def test_a_tensor_is_taken_from_an_active_region_and_refused_from_a_paused_one(
    saver, tag, new_tag, device
):
    other, data = new_tag(), noise(MiB)
    tensor = place(saver, other, device, data)
    saver.pause(other)
    with pytest.raises(PausedMemoryError, match="adopt tensor 0"):
        offload(tensor, tag=tag)
    saver.resume(other)
    trainer = offload(tensor, tag=tag)
    saver.pause(other)
    assert holds(tensor, data)
    trainer.pause()
    assert not is_mapped(tensor)


def test_memory_that_torch_does_not_own_is_replaced_under_all_its_views(tag, device):
    data = noise(MiB)
    tensor = torch.from_dlpack(on(device, data).__dlpack__())
    view = tensor[100:200]
    assert not tensor.untyped_storage().resizable()
    trainer = offload(tensor, tag=tag)
    trainer.pause()
    assert not is_mapped(tensor) and not is_mapped(view)
    trainer.resume()
    assert holds(tensor, data) and view.data_ptr() == tensor.data_ptr() + 100


def test_what_cannot_be_adopted_is_named_and_stays_usable(tag, new_tag, warned):
    model = Model()
    model.shift.share_memory_()
    other = offload(model.layers[0][0].bias, tag=new_tag())
    offload(model, tag=tag).pause()
    (warning,) = warned()
    assert "Model.shift: it is in shared" in warning and "Model.layers.0.0.bias" in warning
    assert model.shift.sum() > 0 and is_mapped(model.layers[0][0].bias) and other


def test_calls_with_one_tag_pause_together(tag, device):
    first, second = on(device, noise(100)), on(device, noise(200))
    trainer = offload(first, tag=tag)
    offload(second, tag=tag)
    trainer.pause()
    with pytest.raises(PausedMemoryError):
        second.cpu()
    with pytest.raises(PausedMemoryError, match="another tag"):
        offload(on(device, noise(1)), tag=tag)


def test_a_forgotten_trainer_is_freed_and_its_tag_can_be_used_again(saver, tag, device):
    parameter, optimizer, *_ = with_known_state(device, 4 * MiB)
    offload(optimizer, tag=tag).pause()
    alive = weakref.ref(optimizer)
    del parameter, optimizer, _
    gc.collect()
    assert alive() is None
    tensor = on(device, noise(100))
    offload(tensor, tag=tag)
    assert holds(tensor, noise(100)) and saver.stats()[f"{tag}.optimizer"].size_bytes == 0


def test_bad_arguments(tag, new_tag):
    model = Model()
    with pytest.raises(ValueError, match="at least one"):
        offload()
    with pytest.raises(TypeError, match="not generator"):
        offload(model.parameters())
    with pytest.raises(TypeError, match="TorchScript"):
        offload(torch.jit.ScriptModule())
    with pytest.raises(TypeError, match="tag"):
        offload(model, tag=None)
    trainer = offload(model, tag=tag)
    with pytest.raises(ValueError, match="already"):
        offload(model, tag=new_tag())
    with pytest.raises(ValueError, match="timeout"):
        trainer.resume(timeout=-1)


def test_a_failed_pause_leaves_all_usable(tag, device, monkeypatch):
    parameter, optimizer, state, data = with_known_state(device)
    trainer = offload(optimizer, tag=tag)
    monkeypatch.setenv("TMS_BACKUP", "disk")
    monkeypatch.setenv("TMS_DISK_BACKUP_DIR", "/dev/null/missing")
    with pytest.raises(BackupError):
        trainer.pause()
    assert type(state) is torch.Tensor and holds(state, data) and is_mapped(parameter)


@pytest.mark.cuda
@pytest.mark.exclusive
def test_a_resume_without_room_for_the_optimizer_leaves_all_paused(tag, neighbour):
    parameter, optimizer, state, data = with_known_state("cuda", 64 * MiB)
    trainer = offload(optimizer, tag=tag)
    trainer.pause()
    neighbour.fill(leave=96 * MiB)
    with pytest.raises(OutOfMemoryError):
        trainer.resume()
    assert not is_mapped(parameter)
    with pytest.raises(PausedMemoryError):
        parameter.cpu()
    neighbour.drop()
    trainer.resume(timeout=30)
    assert holds(state, data)


@pytest.mark.cuda
@pytest.mark.exclusive
@pytest.mark.parametrize("room", ["one tensor", "none"])
@pytest.mark.parametrize("layout", ["a segment each", "one segment"])
def test_a_nearly_full_gpu(saver, tag, neighbour, room, layout):
    offload(torch.empty(1, device="cuda"), tag=tag)  # loads the core's kernels
    settle()
    size, count = 16 * MiB, 6
    if layout == "one segment":
        torch.empty(size * count, dtype=torch.uint8, device="cuda")
    tensors = [on("cuda", noise(size, seed)) for seed in range(count)]
    neighbour.fill(leave=size + WITHHELD if room == "one tensor" else 4 * MiB)
    trainer = offload(*tensors, tag=tag)
    if (room, layout) == ("one tensor", "a segment each"):
        assert saver.stats()[tag].size_bytes >= size * count
    assert all(holds(tensor, noise(size, seed)) for seed, tensor in enumerate(tensors))
    before = torch.cuda.mem_get_info()[0]
    trainer.pause()
    assert torch.cuda.mem_get_info()[0] - before >= size * count
    with pytest.raises(PausedMemoryError):
        tensors[-1].cpu()
    trainer.resume()
    assert saver.stats()[tag].size_bytes >= size * count
    assert all(holds(tensor, noise(size, seed)) for seed, tensor in enumerate(tensors))


@pytest.mark.cuda
def test_memory_that_was_not_given_is_reported(tag, warned):
    stray = torch.empty(GiB // 4, dtype=torch.uint8, device="cuda")
    tensor = on("cuda", noise(100))
    offload(tensor, tag=tag).pause()
    assert any("not given to offload" in warning for warning in warned()) and is_mapped(stray)


@pytest.mark.cuda
@pytest.mark.parametrize("expandable", [False, True])
def test_a_workspace_in_a_large_segment_does_not_hold_it(run_python, expandable):
    code = """
        import torch
        from tests.support import GiB, MiB, holds, noise
        from tms_integrations import offload, torch_memory_saver

        torch.empty(GiB // 2, dtype=torch.uint8, device="cuda")  # stays in torch's cache
        tensor = noise(8 * MiB).cuda()
        square = torch.empty(64, 64, device="cuda", requires_grad=True)
        (square @ square).sum().backward()
        trainer = offload(tensor, tag="trainer")
        trainer.pause()
        assert torch_memory_saver.stats().untagged_bytes <= 200 * MiB, torch_memory_saver.stats()
        trainer.resume()
        assert holds(tensor, noise(8 * MiB))
    """
    run_python(code, {"PYTORCH_ALLOC_CONF": f"expandable_segments:{expandable}"})


@pytest.mark.cuda
def test_another_processs_weights_are_left_alone(saver, new_tag, tag, warned):
    owned = place(saver, new_tag(), "cuda", noise(8 * MiB))
    model = nn.Module()
    [base] = _memory.import_tensors(_memory.export_tensors([owned]))
    model.base, model.adapter = nn.Parameter(base, False), on("cuda", noise(1000))
    trainer = offload(model, tag=tag)
    trainer.pause()
    assert type(model.base) is nn.Parameter and model.base.data_ptr() == base.data_ptr()
    assert holds(model.base, noise(8 * MiB)) and not is_mapped(model.adapter)
    assert saver.stats()[tag].size_bytes < 8 * MiB and not warned()
    trainer.resume()
    assert holds(model.adapter, noise(1000))


@pytest.mark.cuda
def test_a_tensor_that_another_process_holds_is_not_moved(saver, new_tag, tag, warned):
    owned = place(saver, new_tag(), "cuda", noise(MiB))
    address, held = owned.data_ptr(), _memory.import_tensors(_memory.export_tensors([owned]))
    trainer = offload(owned, tag=tag)
    assert owned.data_ptr() == address and "tensor 0: it is shared" in warned()[0]
    held.clear()
    trainer.pause()
    assert not is_mapped(owned)
