"""Deferred tensors behave as CUDA tensors would, inside the block and after it."""

import contextlib
import copy
import io
import os

import numpy
import pytest
import torch
from torch import nn

from tms_integrations import MemorySaverError, deferred

GPU0, GPU1 = torch.device("cuda:0"), torch.device("cuda:1")
ONES = [1.0, 1.0]

PLACEMENTS = {
    "cuda()": (lambda: torch.ones(2).cuda(), GPU0),
    "cuda(1)": (lambda: torch.ones(2).cuda(1), GPU1),
    "cuda(device=)": (lambda: torch.ones(2).cuda(device="cuda:1", non_blocking=True), GPU1),
    "to(str)": (lambda: torch.ones(2).to("cuda"), GPU0),
    "to(int)": (lambda: torch.ones(2).to(1), GPU1),
    "to(device=)": (lambda: torch.ones(2).to(device=GPU1, non_blocking=True), GPU1),
    "to(tensor)": (lambda: torch.ones(2).to(torch.ones(1, device=1)), GPU1),
    "type_as": (lambda: torch.ones(2).type_as(torch.ones(1, device=1)), GPU1),
    "type(str)": (lambda: torch.ones(2).type("torch.cuda.FloatTensor"), GPU0),
    "device=str": (lambda: torch.ones(2, device="cuda"), GPU0),
    "device=int": (lambda: torch.ones(2, device=0), GPU0),
    "device(int)": (lambda: torch.tensor(ONES, device=torch.device(1)), GPU1),
    "like": (lambda: torch.ones_like(torch.zeros(2, device=1)), GPU1),
    "new": (lambda: torch.zeros(3, device=1).new_tensor(ONES), GPU1),
    "between GPUs": (lambda: torch.ones(2, device=0).to(1), GPU1),
    "result": (lambda: torch.stack([torch.zeros(2, device=1)]).exp().max(0).values, GPU1),
}


@pytest.fixture(params=["inside", "after"])
def made(request):
    """Builds something in a block, and runs the test inside that block or after it."""
    with contextlib.ExitStack() as block:

        def make(build):
            block.enter_context(deferred())
            result = build()
            if request.param == "after":
                block.close()
            return result

        yield make


@pytest.mark.parametrize("how", PLACEMENTS)
def test_placement_reports_cuda_and_holds_the_values(made, how):
    build, device = PLACEMENTS[how]
    tensor = made(build)
    assert (tensor.device, tensor.get_device()) == (device, device.index)
    assert (tensor.is_cuda, tensor.is_cpu, tensor.type()) == (True, False, "torch.cuda.FloatTensor")
    assert tensor.tolist() == ONES
    assert repr(tensor) == f"{tensor}" == f"tensor([1., 1.], device='{device}')"


@pytest.mark.parametrize(
    "place",
    [
        lambda: nn.Linear(2, 2).cuda(),
        lambda: nn.Linear(2, 2).to(0),
        lambda: nn.Linear(2, 2).to("cuda", torch.float64),
        lambda: nn.Linear(2, 2, device="cuda"),
        lambda: copy.deepcopy(nn.Linear(2, 2).cuda()),
    ],
)
def test_module_is_placed_and_trains(made, place):
    model = made(place)
    assert isinstance(model.weight, nn.Parameter)
    model(model.bias.detach()).sum().backward()
    assert model.weight.device == model.weight.grad.device == GPU0
    assert model.bias.grad.tolist() == ONES


def test_default_device_is_deferred():
    with deferred():
        with torch.device("cuda"):
            model, plain = nn.Linear(2, 2), torch.ones(2, device="cpu")
        with torch.device("meta"):
            assert torch.ones(2).is_meta
    assert (model.weight.device, plain.device.type) == (GPU0, "cpu")


def test_parameter_subclass_keeps_its_class(made):
    class Sharded(nn.Parameter):
        pass

    parameter = made(lambda: Sharded(torch.ones(2, device="cuda")))
    assert isinstance(parameter, Sharded)
    assert parameter.is_cuda


def test_changing_device_copies_and_staying_does_not():
    array, on_cpu = numpy.ones(2, dtype="float32"), torch.ones(2)
    with deferred():
        copies = [on_cpu.cuda(), torch.as_tensor(on_cpu, device=0), torch.asarray(array, device=0)]
        for tensor in copies:
            assert tensor.cuda() is tensor.to(0) is tensor.float() is tensor
            assert tensor.to(0, copy=True).data_ptr() != tensor.data_ptr()
            tensor.cpu().zero_()
            tensor.add_(1)
            assert tensor.tolist() == [2, 2]
        assert on_cpu.is_cpu
    assert on_cpu.tolist() == array.tolist() == ONES


def test_conversions_keep_or_leave_the_device(made):
    tensor = made(lambda: torch.ones(1, 2, 2, 2, device=1))
    half = tensor.to(torch.float16, memory_format=torch.channels_last)
    assert (half.device, half.dtype, half.stride(1)) == (GPU1, torch.float16, 1)
    assert tensor.type(torch.int32).device == GPU1
    assert tensor.to("meta").is_meta
    for plain in (tensor.cpu(), tensor.to("cpu"), torch.ones_like(tensor, device="cpu")):
        assert type(plain) is torch.Tensor
        assert plain.numpy().sum() == 8
    with pytest.raises(TypeError, match="can't convert cuda:1 device type tensor to numpy"):
        tensor.numpy()


def test_module_can_go_back_to_the_cpu(made):
    model = made(lambda: nn.Linear(2, 2).cuda()).cpu()
    assert type(model.weight) is nn.Parameter
    assert model(torch.ones(2)).is_cpu


MIXED = {
    "add": lambda gpu, cpu: gpu + cpu,
    "reversed": lambda gpu, cpu: cpu * gpu,
    "cat": lambda gpu, cpu: torch.cat([gpu, cpu]),
    "linear": lambda gpu, cpu: nn.functional.linear(cpu, gpu[None]),
    "out": lambda gpu, cpu: torch.neg(gpu, out=cpu),
    "into a CPU scalar": lambda gpu, cpu: cpu[0].add_(gpu[0]),
    "GPU scalar": lambda gpu, cpu: cpu + gpu[0],
    "CPU by GPU index": lambda gpu, cpu: cpu[gpu.long()],
    "scattered": lambda gpu, cpu: gpu.__setitem__(gpu.long(), cpu),
}
ALLOWED = {
    "CPU scalar": (lambda gpu, cpu: gpu * cpu[0], "cuda"),
    "CPU index": (lambda gpu, cpu: gpu[cpu.long()], "cuda"),
    "copy in": (lambda gpu, cpu: gpu.copy_(cpu), "cuda"),
    "copy out": (lambda gpu, cpu: cpu.copy_(gpu), "cpu"),
    "slice": (lambda gpu, cpu: gpu.__setitem__(slice(None), cpu) or gpu, "cuda"),
    "view_as": (lambda gpu, cpu: cpu.view_as(gpu), "cpu"),
    "reshape_as": (lambda gpu, cpu: cpu[:1].expand(2).reshape_as(gpu), "cpu"),
}


@pytest.mark.parametrize("how", MIXED)
def test_mixing_with_cpu_tensors_raises(made, how):
    with pytest.raises(RuntimeError, match="same device"):
        MIXED[how](made(lambda: torch.ones(2).cuda()), torch.ones(2))


@pytest.mark.parametrize("how", ALLOWED)
def test_mixing_that_torch_allows_works(made, how):
    action, device = ALLOWED[how]
    result = action(made(lambda: torch.ones(2).cuda()), torch.ones(2))
    assert (result.device.type, result.tolist()) == (device, ONES)


@pytest.mark.gpu
def test_a_real_gpu_draws_the_same_lines():
    for action in MIXED.values():
        with pytest.raises(RuntimeError, match="device"):
            action(torch.ones(2).cuda(), torch.ones(2))
    for action, device in ALLOWED.values():
        assert action(torch.ones(2).cuda(), torch.ones(2)).device.type == device


def test_mixing_two_gpus_raises(made):
    first, second = made(lambda: (torch.ones(2, device=0), torch.ones(2, device=1)))
    with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
        first + second


def test_checkpoints_load_and_save(made):
    source, file = nn.Linear(2, 2), io.BytesIO()
    model = made(lambda: nn.Linear(2, 2).cuda())
    model.load_state_dict(source.state_dict())
    torch.save([model.state_dict(), model.weight], file)
    state, weight = torch.load(io.BytesIO(file.getvalue()))
    assert state["weight"].tolist() == weight.tolist() == source.weight.tolist()
    assert copy.deepcopy(model.state_dict())["bias"].is_cuda
    assert f"{model.bias.detach()[0]:.3f}" == f"{source.bias[0].item():.3f}"


def test_what_cannot_be_deferred_is_refused():
    with deferred():
        with pytest.raises(TypeError, match="dense tensors only"):
            torch.eye(2).to_sparse().cuda()
        with pytest.raises(RuntimeError, match="must be cuda device"):
            torch.ones(2).cuda("cpu")
        with pytest.raises(NotImplementedError, match="meta tensor"):
            torch.ones(2, device="meta").cuda()
        with pytest.raises(MemorySaverError, match="nested"), deferred():
            pass


def test_block_restores_what_it_changed_also_after_an_error():
    before = dict(os.environ), torch.backends.cudnn.enabled
    with pytest.raises(KeyError), deferred():
        tensor = torch.ones(2).cuda()
        raise KeyError
    assert (dict(os.environ), torch.backends.cudnn.enabled) == before
    assert torch.overrides._get_current_function_mode_stack() == []
    assert tensor.is_cuda
