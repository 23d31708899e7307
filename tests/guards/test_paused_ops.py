"""`saver.guard()` and TMS_GUARD."""

import copy
import inspect
import io
import re

import pytest
import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tms_integrations import PausedMemoryError

VALUES = torch.arange(12.0).view(3, 4)

# What a user does, and how the error names it.
USES = {
    "arithmetic": (lambda t: t + 1, "aten.add"),
    "in place": (lambda t: t.zero_(), "aten.zero_"),
    "a view": (lambda t: t[1:].t().sum(), "aten.sum"),
    "in a list": (lambda t: torch.cat([torch.empty_like(t), t]), "aten.cat"),
    "as out=": (lambda t: torch.neg(torch.empty_like(t), out=t), "aten.neg"),
    "copied from": (lambda t: torch.empty(3, 4).copy_(t), "aten.copy_"),
    "assigned to": (lambda t: t.__setitem__(0, 1.0), "aten.fill_"),
    "converted": (lambda t: t.to("cpu", torch.float64), "aten._to_copy"),
    "reshaped by copy": (lambda t: t.t().reshape(-1), "aten.clone"),
    "resized": (lambda t: t.resize_(1000), "aten.resize_"),
    "item": (lambda t: t[0, 0].item(), r"aten.(item|_local_scalar_dense)"),
    "tolist": (lambda t: t.tolist(), "Tensor.tolist"),
    "numpy": (lambda t: t.numpy(force=True), "Tensor.numpy"),
    "dlpack": (lambda t: t.__dlpack__(), "Tensor.__dlpack__"),
    "deepcopy": (copy.deepcopy, "Tensor.__deepcopy__"),
    "in a literal": (lambda t: torch.tensor([t[0, 0]]), "torch.tensor"),
    "saved": (lambda t: torch.save({"w": t}, io.BytesIO()), "torch.save"),
}


@pytest.fixture
def weights(saver, tag, device):
    with saver.region(tag=tag, enable_cpu_backup=True, device=device):
        return VALUES.to(device, copy=True)


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("use", USES)
def test_use_of_a_paused_tensor_raises_and_loses_nothing(saver, tag, weights, use, grad_mode):
    action, operation = USES[use]
    saver.pause(tag)
    with saver.guard(), grad_mode():
        with pytest.raises(PausedMemoryError, match=f"{operation}.*'{tag}'"):
            action(weights)
        saver.resume(tag)
        assert torch.equal(weights.cpu(), VALUES)


def test_error_gives_bytes_pause_site_and_remedy(saver, tag, weights):
    line = inspect.currentframe().f_lineno + 1
    saver.pause(tag)
    with saver.guard(), pytest.raises(PausedMemoryError) as caught:
        weights.sum()
    for part in ("48 bytes", f"{__file__}:{line}", f"resume('{tag}')"):
        assert part in str(caught.value)


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_metadata_and_views_work_while_paused(saver, tag, weights, device, grad_mode):
    address = weights.data_ptr()
    saver.pause(tag)
    with saver.guard(), grad_mode():
        assert (weights.shape, weights.dtype, len(weights)) == ((3, 4), torch.float32, 3)
        assert weights.device.type == device
        assert weights.untyped_storage().data_ptr() == address
        assert weights.detach().reshape(-1)[4:].data_ptr() == address + 16
        assert weights.to(device).contiguous() is weights
        assert torch.empty_like(weights).shape == (3, 4)


@pytest.mark.parametrize("show", [repr, str, "{}".format, lambda t: repr(torch.nn.Parameter(t))])
def test_printing_a_paused_tensor_says_that_it_is_paused(saver, tag, weights, show):
    saver.pause(tag)
    with saver.guard():
        assert f"<paused, tag '{tag}'>, size=(3, 4), dtype=torch.float32" in show(weights)
        assert show(torch.tensor([7.0])).count("7.") == 1


def test_other_tags_and_backups_stay_usable(saver, tag, new_tag, weights, device):
    with saver.region(tag=new_tag(), device=device):
        other = VALUES.to(device, copy=True)
    with saver.guard():
        saver.pause(tag)
        assert other.cpu().tolist() == VALUES.tolist()
        assert torch.equal(saver.get_cpu_backup(weights), VALUES)


def test_backward_pass_is_guarded(saver, tag, weights, device):
    x = torch.ones(3, 4).to(device).requires_grad_()
    product = x * weights
    saver.pause(tag)
    with saver.guard(), pytest.raises(PausedMemoryError, match=r"aten\.mul"):
        product.backward(torch.ones(3, 4).to(device))


def test_sparse_tensor_on_paused_values_is_guarded(saver, tag):
    with saver.region(tag=tag, device="cpu"):
        sparse = torch.eye(4).to_sparse()
    saver.pause(tag)
    with saver.guard(), pytest.raises(PausedMemoryError):
        sparse.to_dense()


def test_guard_leaves_results_and_compilation_alone(saver, tag, weights):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    saver.pause(tag)
    with saver.guard():
        result = torch.compile(lambda x: x.sin() + 1, backend=backend, fullgraph=True)(VALUES)
    assert len(graphs) == 1
    assert torch.equal(result, VALUES.sin() + 1)


def test_no_mode_is_active_outside_the_guard(saver, tag, weights):
    saver.pause(tag)
    with pytest.raises(PausedMemoryError), saver.guard():
        weights.sum()
    assert _get_current_function_mode_stack() == _get_current_dispatch_mode_stack() == []


@pytest.mark.gpu
def test_gpu_computes_correctly_after_each_error(saver, tag):
    with saver.region(tag=tag, enable_cpu_backup=True):
        weights = VALUES.cuda()
    for action, _ in USES.values():
        saver.pause(tag)
        with saver.guard(), pytest.raises(PausedMemoryError):
            action(weights)
        saver.resume(tag)
        assert torch.equal((weights @ weights.t()).cpu(), VALUES @ VALUES.t())


def test_variable_guards_every_later_thread_and_keeps_open_modes_intact(run_python, device):
    result = run_python(
        f"""
        import threading
        import torch
        from torch.utils.flop_counter import FlopCounterMode
        from tms_integrations import PausedMemoryError, torch_memory_saver as saver

        def use():
            try:
                weights.sum()
            except PausedMemoryError as error:
                print(error)

        with torch.device("cpu"), FlopCounterMode(display=False) as counter:
            with saver.region(tag="w", enable_cpu_backup=True, device={device!r}):
                weights = torch.ones(8).to({device!r})
        torch.ones(4, 4) @ torch.ones(4, 4)
        assert counter.get_total_flops() == 0, "the user's mode outlived its block"

        saver.pause("w")
        use()
        thread = threading.Thread(target=use)
        thread.start()
        thread.join()
        saver.resume("w")
        assert weights.tolist() == [1] * 8
        """,
        {"TMS_GUARD": " Yes "},
    )
    assert len(re.findall("aten.sum.*'w'", result.stdout)) == 2
    assert "Exception" not in result.stderr
