"""Releasing the CUDA context over the fake driver, which counts any CUDA call meanwhile."""

import logging
import textwrap

import pytest
import torch

from tests.idle.gpus import FAKE_GPUS, use_fake_gpus
from tests.support import MiB, holds, noise, place
from tms_integrations._engines.plugin.failures import attempt
from tms_integrations._engines.plugin.idle import Admit, Depth, Idler, Refuse, Step
from tms_integrations._engines.plugin.memory import EngineMemory, Release
from tms_integrations._native import checkpoint, nvml
from tms_integrations._neighbours import this_process
from tms_integrations.errors import MemorySaverError

pytestmark = pytest.mark.fake
LOGGER = logging.getLogger("test")
NVML_THAT_TELLS_ITS_PROCESS = """
    import os, types

    NVMLError = NVMLError_NotFound = LookupError
    nvmlInit = lambda: None
    nvmlDeviceGetIndex = lambda handle: 3
    nvmlDeviceGetMemoryInfo = lambda handle: types.SimpleNamespace(free=os.getpid(), total=7)

    def nvmlDeviceGetHandleByUUID(uuid):
        if uuid != "GPU-known":
            raise NVMLError("Not Found")
"""


@pytest.fixture
def memory(tmp_path, monkeypatch):
    use_fake_gpus(tmp_path, monkeypatch.setattr)
    monkeypatch.setattr(checkpoint, "_state", type(checkpoint._state)())
    monkeypatch.setattr(this_process(), "notice", this_process().notice)
    torch.ones(1).cuda()
    yield EngineMemory("An engine", "dp0-rank0", LOGGER)
    if checkpoint.is_released():
        checkpoint.restore()


def test_a_request_restores_the_context_only_once_there_is_room(
    memory, saver, tag, fake, monkeypatch
):
    for name, value in {"IDLE_SLEEP": "0s", "IDLE_RELEASE_CONTEXT": "0s"}.items():
        monkeypatch.setenv(f"TMS_{name}", value)
    monkeypatch.setenv("TMS_RESUME_TIMEOUT", "0")
    data = noise(4 * MiB)
    weights, untagged = place(saver, tag, "cuda", data), data.cuda()
    idler = Idler("An engine", "dp0", LOGGER)
    idler.ready([memory.footprint()])
    work = {
        Step.RELEASE_WEIGHTS: lambda: memory.release(Release({tag: "host"})),
        Step.RELEASE_CONTEXT: memory.release_context,
        Step.RESTORE_CONTEXT: memory.restore_context,
        Step.WAKE: lambda: memory.resume([tag], 0),
    }

    def next_action():
        while (action := idler.poll(busy=False)) is None:
            pass
        if isinstance(action, Step):
            work[action]()
            idler.done(None, [memory.footprint()])
        return action

    assert [next_action(), next_action()] == [Step.RELEASE_WEIGHTS, Step.RELEASE_CONTEXT]
    gpu = nvml.gpu_memory(FAKE_GPUS[0])
    assert gpu.free == gpu.total
    memory.publish()
    assert memory.report()["tags"][tag]["state"] == "paused"

    fake.set_neighbour(gpu.total - MiB)
    try:
        assert idler.hold("first") and isinstance(next_action(), Refuse)
    finally:
        fake.set_neighbour(0)
    assert idler.depth == Depth.NO_CONTEXT and idler.hold("second")
    actions = [next_action() for _ in range(3)]
    assert actions == [Step.RESTORE_CONTEXT, Step.WAKE, Admit(["second"])]
    assert holds(weights, data) and torch.equal(untagged.cpu(), data)
    idler.close()


@pytest.mark.parametrize(("call", "is_tried_again"), [("Lock", True), ("Checkpoint", False)])
def test_a_refused_release_leaves_the_context_usable(memory, fake, call, is_tried_again):
    name = f"cuCheckpointProcess{call}"
    with fake.failing(name, error=801), pytest.raises(MemorySaverError, match=f"{name}.*SUPPORTED"):
        memory.release_context()
    assert torch.ones(3).cuda().cpu().tolist() == [1, 1, 1]
    attempt(memory.release_context)
    assert checkpoint.is_released() == is_tried_again


def test_a_process_without_its_context_exits_without_a_cuda_call(run_python):
    code = """
        import atexit, ctypes
        from tms_integrations._native import checkpoint

        cuda = ctypes.CDLL("libcuda.so.1")
        assert cuda.cuInit(0) == 0
        atexit.register(lambda: print("called CUDA:", cuda.cuInit(0)))
        checkpoint.release()
        print("released")
        raise RuntimeError
    """
    result = run_python(code, check=False)
    assert (result.stdout, result.returncode) == ("released\n", 1)


def test_another_process_asks_nvml_while_the_context_is_released(run_python, tmp_path):
    """On hardware, the process's own call would wait for ever."""
    (tmp_path / "pynvml.py").write_text(textwrap.dedent(NVML_THAT_TELLS_ITS_PROCESS))
    code = f"""
        import ctypes, os, sys
        import psutil, pytest

        sys.path.insert(0, {str(tmp_path)!r})
        from tms_integrations._native import checkpoint, nvml

        assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
        checkpoint.release()
        number, helper, total = nvml.gpu_memory("known")
        assert (number, total) == (3, 7) and helper != os.getpid()
        with pytest.raises(OSError, match="the GPU other: Not Found"):
            nvml.gpu_memory("other")
        assert nvml.process_bytes() is None and "pynvml" not in sys.modules
        psutil.Process(killed := helper).kill()
        os.waitid(os.P_PID, killed, os.WEXITED | os.WNOWAIT)
        helper = nvml.gpu_memory("known").free
        assert helper not in (killed, os.getpid())
        checkpoint.restore()
        assert nvml.gpu_memory("known").free == os.getpid() and not psutil.pid_exists(helper)
    """
    run_python(code, fresh=True)
