"""The adapter, real and no-op, and what importing the package costs."""

import inspect

import pytest
import torch

import tms_integrations
from tests.support import MiB, holds, is_mapped, noise, place
from tms_integrations import TorchMemorySaverAdapter

METHODS = [
    *("region", "cuda_graph", "graph_pool", "pause", "resume", "resume_async", "prepare"),
    *("disable", "guard", "stats", "get_cpu_backup", "check_validity", "configure_subprocess"),
]


def test_the_package_exports_only_the_promised_names():
    assert set(tms_integrations.__all__) - {"__version__"} == {
        *("TorchMemorySaver", "TorchMemorySaverAdapter", "torch_memory_saver"),
        *("configure_subprocess", "deferred", "offload"),
        *("MemorySaverError", "OutOfMemoryError", "PausedMemoryError", "BackupError"),
    }
    assert all(hasattr(tms_integrations, name) for name in tms_integrations.__all__)


@pytest.mark.parametrize("name", ["OutOfMemoryError", "PausedMemoryError", "BackupError"])
def test_one_except_clause_catches_every_error(name):
    assert issubclass(getattr(tms_integrations, name), tms_integrations.MemorySaverError)
    assert issubclass(tms_integrations.MemorySaverError, RuntimeError)
    is_torchs = issubclass(getattr(tms_integrations, name), torch.OutOfMemoryError)
    assert is_torchs == (name == "OutOfMemoryError")


@pytest.mark.parametrize("enable", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_both_adapters_take_the_savers_arguments(saver, enable, method):
    def arguments(owner):
        parameters = inspect.signature(getattr(owner, method)).parameters.values()
        return [(one.name, one.kind, one.default) for one in parameters]

    assert arguments(TorchMemorySaverAdapter.create(enable=enable)) == arguments(saver)


def test_the_real_adapter_hands_on_to_the_process_saver(saver, tag, device, warned):
    adapter, data = TorchMemorySaverAdapter.create(enable=True), noise(MiB)
    adapter.check_validity("a caller")
    tensor = place(adapter, tag, device, data)
    adapter.pause(tag)
    assert saver.stats()[tag].state == "paused" and not is_mapped(tensor)
    assert holds(adapter.get_cpu_backup(tensor), data)
    adapter.resume(tag)
    assert adapter.enabled and holds(tensor, data) and warned() == []


@pytest.mark.parametrize(
    ("name", "value"), [("retain_cpu_backup", False), ("memory_margin_bytes", MiB)]
)
def test_a_setting_on_the_real_adapter_is_the_savers(run_python, name, value):
    run_python(f"""
        from tms_integrations import TorchMemorySaverAdapter, torch_memory_saver

        assert torch_memory_saver.{name} != {value}
        TorchMemorySaverAdapter.create(True).{name} = {value}
        assert torch_memory_saver.{name} == {value}
    """)


def test_the_no_op_changes_nothing(saver, tag, device):
    adapter, data = TorchMemorySaverAdapter.create(enable=False), noise(MiB)
    tensor = place(adapter, tag, device, data)
    adapter.pause(tag)
    adapter.pause()
    assert holds(tensor, data) and not adapter.enabled
    assert tag not in saver.stats() and len(adapter.stats()) == 0
    assert adapter.get_cpu_backup(tensor) is None


def test_the_no_op_warns_a_caller_that_needs_the_real_one(warned):
    TorchMemorySaverAdapter.create(enable=False).check_validity("release_memory_occupation")
    (message,) = warned()
    assert "release_memory_occupation" in message


@pytest.mark.cuda
def test_the_no_op_still_captures_graphs():
    adapter, graph, data = TorchMemorySaverAdapter.create(False), torch.cuda.CUDAGraph(), noise(MiB)
    source = data.cuda()
    with adapter.cuda_graph(graph, pool=adapter.graph_pool()):
        output = source.clone()
    adapter.pause("cuda_graph")
    graph.replay()
    assert holds(output, data)


def test_importing_and_the_no_op_load_no_native_code_and_start_no_cuda(run_python):
    run_python("""
        import os, pathlib, threading
        import torch
        from tests import fake_cuda

        before = dict(os.environ), threading.active_count()
        from tms_integrations import *

        TorchMemorySaverAdapter.create(enable=True)
        adapter = TorchMemorySaverAdapter.create(enable=False)
        with adapter.configure_subprocess(), adapter.region("a", enable_cpu_backup=True):
            with adapter.disable(), adapter.guard():
                tensor = torch.ones(3)
        adapter.prepare("a").result()
        adapter.pause("a"), adapter.resume("a"), adapter.resume_async("a").result()
        str(adapter.stats()), adapter.get_cpu_backup(tensor)
        adapter.retain_cpu_backup, adapter.memory_margin_bytes = False, 1
        adapter.hook_mode = "torch"

        assert "libtmsi" not in pathlib.Path("/proc/self/maps").read_text()
        assert not torch.cuda.is_initialized()
        assert not fake_cuda.active() or not fake_cuda.driver().counter("started")
        assert (dict(os.environ), threading.active_count()) == before
        assert torch_memory_saver.retain_cpu_backup
    """)
