"""Several vLLM servers that take turns at the fake driver's GPUs."""

import contextlib
import sys

import pytest

from tests.engines import models, rigging
from tests.engines.servers import VllmWithoutKernels
from tests.idle import gpus, scenario
from tests.idle import servers as idle_servers
from tms_integrations._native import nvml

pytestmark = [pytest.mark.vllm, pytest.mark.fake, pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(autouse=True)
def _fake_gpus(tmp_path, monkeypatch):
    gpus.use_fake_gpus(tmp_path, monkeypatch.setattr)
    monkeypatch.setenv("FAKE_GPUS_FOLDER", str(tmp_path))
    monkeypatch.setitem(models.SHAPES, "tiny", VllmWithoutKernels.SHAPE | {"vocab_size": 9000})


def test_three_servers_take_turns_and_one_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(nvml, "gpu_uuids", lambda: gpus.FAKE_GPUS)
    monkeypatch.setattr(idle_servers, "VllmServer", VllmWithoutKernels)
    scenario.run([("vllm", sys.executable)] * 3, tmp_path)


def test_replicas_give_way_before_all_have_started(tmp_path):
    """Both want most of one GPU, so the second can start only once the first has given way."""
    args = {"data_parallel_size": 2, "api_server_count": 1}
    args |= {"gpu_memory_utilization": 0.6, "kv_cache_memory_bytes": 9 << 30}
    model = models.write_llama(tmp_path / "model")
    env = rigging.environment(tmp_path) | {"TMS_IDLE_SLEEP": "forever"}
    with contextlib.closing(VllmWithoutKernels(model, tmp_path, args, env)) as server:
        server.wait(240)
        assert "gives way to" in server.log()
        assert server.complete([1, 2], 4) == server.complete([1, 2], 4)
