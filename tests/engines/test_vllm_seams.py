"""The plugin inside the real vLLM's worker, executor and server, with no model running."""

import asyncio
import dataclasses
import logging
import threading
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.engines import launch
from tests.engines.contents import MIB, Model, noise
from tests.support import free_bytes_after_reclaiming
from tms_integrations import errors
from tms_integrations import vllm as plugin

pytestmark = [pytest.mark.vllm, pytest.mark.fake]

TAGS = {"weights", "kv_cache", "runtime", "workspace"}
EVERYTHING = {"small", "buffer", "plain", "large"}


@pytest.fixture(scope="module", autouse=True)
def _vllm_on_cuda():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in launch.vllm_environment().items():
            patch.setenv(name, value)
        import vllm.v1.worker.gpu_worker  # noqa: F401
        from vllm.platforms import PlatformEnum, current_platform
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        patch.setattr(current_platform, "_enum", PlatformEnum.CUDA)
        patch.setattr("vllm.v1.worker.worker_base.set_current_vllm_config", mock.MagicMock())
        yield


def start_worker(**model_config):
    """A real worker, taken through its wrapper as far as the device."""
    from vllm.v1.worker.gpu_worker import Worker
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    config = {
        "enable_sleep_mode": True,
        "enable_cumem_allocator": True,
        "sleep_mode_backend": "cumem",
        "sleep_preserve_parameter_names": [],
        "enable_nccl_comm_suspend": False,
    }
    worker = object.__new__(Worker)
    worker.model_config = SimpleNamespace(**config | model_config)
    worker.vllm_config = SimpleNamespace(
        model_config=worker.model_config,
        parallel_config=SimpleNamespace(data_parallel_index=0, data_parallel_size=1, world_size=1),
    )
    worker.rank = 0
    worker._sleep_mode_backend = None
    worker.init_device = worker.compile_or_warm_up_model = lambda: None
    wrapper = WorkerWrapperBase()
    wrapper.worker, wrapper.vllm_config = worker, worker.vllm_config
    wrapper.init_device()
    return worker


@pytest.fixture
def worker(fake, monkeypatch):
    monkeypatch.setenv("TMS_RESUME_TIMEOUT", "0")
    worker = start_worker()
    pool = worker._maybe_get_memory_pool_context
    with pool("weights"):
        worker.model = Model()
    worker.values = noise(64 * MIB)
    with pool("runtime"):
        worker.state = worker.values[:64].cuda()
        with pool("kv_cache"):
            worker.cache = worker.values.cuda()
    with pool("workspace"):
        worker.scratch = torch.empty(MIB, device="cuda")
    worker.model_runner = SimpleNamespace(
        model=worker.model, get_model=lambda: worker.model, get_draft_model=lambda: None
    )
    yield worker
    monkeypatch.undo()
    fake.set_neighbour(0)
    allocator().wake_up()
    vars(worker).clear()


@pytest.fixture
def log(caplog, monkeypatch):
    """Whether vLLM's loggers reach the root depends on what has run before."""
    logger = logging.getLogger("vllm.tms_integrations")
    monkeypatch.setattr(logger, "propagate", False)
    logger.addHandler(caplog.handler)
    caplog.set_level(logging.INFO, logger.name)
    yield caplog
    logger.removeHandler(caplog.handler)


def allocator():
    from vllm.device_allocator import get_mem_allocator_instance

    return get_mem_allocator_instance()


def paused(saver):
    return {tag for tag, stats in saver.stats().items() if stats.state == "paused"} & TAGS


def leave_free(fake, nbytes):
    fake.set_neighbour(free_bytes_after_reclaiming() - nbytes)


def break_backups(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TMS_BACKUP", "disk")
    monkeypatch.setenv("TMS_DISK_BACKUP_DIR", str(tmp_path / "file" / "folder"))


def add_extensible_cache(worker, nbytes):
    """vLLM's real cache, on vLLM's own driver calls."""
    from vllm.v1.worker.extensible_kv_cache import ExtensibleKVCache

    blocks = nbytes // MIB
    tensor = SimpleNamespace(host_resident=False, size=nbytes, block_stride=MIB)
    config = SimpleNamespace(kv_cache_tensors=[tensor], num_blocks=blocks)
    cache = ExtensibleKVCache(config, torch.device("cuda", 0), mock.Mock())
    cache.commit(blocks)
    worker.model_runner.extensible_kv_cache = cache
    return cache


def test_our_allocator_has_all_of_vllms_interface(worker):
    from vllm.device_allocator.cumem import CuMemAllocator

    public = {name for name, value in vars(CuMemAllocator).items() if name[0] != "_"}
    assert type(allocator()).__module__.startswith("tms_integrations")
    assert public - set(dir(allocator())) == {"instance", "get_instance", "default_tag"}
    assert plugin.status().takes_effect


@pytest.mark.parametrize(
    ("config", "variables"),
    [
        ({"enable_sleep_mode": False}, {}),
        ({"sleep_mode_backend": "other"}, {}),
        ({}, {"TMS_PLUGIN": "0"}),
    ],
)
def test_the_plugin_keeps_out(monkeypatch, config, variables):
    from vllm.device_allocator.cumem import CuMemAllocator

    monkeypatch.setattr(CuMemAllocator, "instance", None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert "sleep" not in vars(start_worker(**config))
    assert CuMemAllocator.instance is None


def test_other_platforms_keep_vllms_allocator(monkeypatch):
    from vllm.platforms import PlatformEnum, current_platform

    monkeypatch.setattr(current_platform, "_enum", PlatformEnum.ROCM)
    assert "sleep" not in vars(start_worker())


def test_another_release_is_refused_with_a_warning(monkeypatch, log):
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from tms_integrations.vllm import _plugin

    monkeypatch.setattr(WorkerWrapperBase, "init_device", lambda self: None)
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.99.0")
    _plugin.register.__wrapped__(plugin._SUPPORT)
    start_worker(enable_sleep_mode=False)
    assert not log.records
    assert "sleep" not in vars(start_worker())
    assert "vLLM 0.99.0" in log.text and "0.24 to 0.35.x" in log.text


@pytest.mark.parametrize("cause", ["switch", "target"])
def test_with_the_switch_off_or_a_target_missing_nothing_is_patched(monkeypatch, log, cause):
    from vllm.v1.executor.abstract import Executor
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from tms_integrations.vllm import _plugin

    support, missing = plugin._SUPPORT, "vllm.v1.worker.gpu_worker:Worker.renamed"
    if cause == "switch":
        monkeypatch.setenv("TMS_PLUGIN", "0")
    else:
        support = dataclasses.replace(support, targets=lambda release: [missing])
    before = Executor.sleep, WorkerWrapperBase.init_device
    _plugin.register.__wrapped__(support)
    assert (Executor.sleep, WorkerWrapperBase.init_device) == before
    assert (missing in log.text) == (missing in support.status().reason) == (cause == "target")


def test_a_mistyped_variable_stops_the_launch(monkeypatch):
    monkeypatch.setattr("vllm.device_allocator.cumem.CuMemAllocator.instance", None)
    monkeypatch.setenv("TMS_HOST_LIMIT", "lots")
    with pytest.raises(ValueError, match="TMS_HOST_LIMIT"):
        start_worker()


def test_level_1_and_waking_by_tag(worker, saver, fake, log):
    awake = fake.used()
    worker.sleep(1)
    assert paused(saver) == TAGS and awake - fake.used() >= 90 * MIB
    assert saver.stats()["kv_cache"].host_bytes == 0
    worker.wake_up(["weights"])
    worker.wake_up(["weights"])
    assert paused(saver) == {"kv_cache"}
    assert worker.model.intact() == EVERYTHING
    assert torch.equal(worker.state.cpu(), worker.values[:64])
    worker.wake_up(["kv_cache"])
    assert paused(saver) == set()
    assert log.text.count("released") == 1 and "resumed kv_cache (64" in log.text


def test_level_2_keeps_what_shares_a_segment_with_a_parameter(worker, saver):
    model = worker.model
    assert len({t.data_ptr() // (2 * MIB) for t in (model.small, model.buffer, model.plain)}) == 1
    worker.sleep(2)
    assert saver.stats()["weights"].last_move_bytes <= 4 * MIB
    worker.wake_up()
    assert "large" not in model.intact()
    model.reload_parameters()
    assert model.intact() == EVERYTHING


def test_level_2_keeps_the_parameters_that_the_user_names(worker):
    worker.model_config.sleep_preserve_parameter_names = ["large"]
    worker.sleep(2)
    worker.wake_up()
    assert "large" in worker.model.intact()


def test_the_kv_cache_is_discarded_alone(worker, saver):
    worker.discard(("kv_cache",))
    assert paused(saver) == {"kv_cache"}
    worker.sleep(1)
    worker.wake_up()
    assert worker.model.intact() == EVERYTHING


def test_the_kv_cache_is_kept_while_the_weights_are_dropped(worker, saver):
    allocator().sleep(offload_tags="kv_cache")
    assert saver.stats()["weights"].undefined
    allocator().wake_up(["kv_cache"])
    assert paused(saver) == {"weights"}
    assert torch.equal(worker.cache.cpu(), worker.values)


def test_a_trainers_own_tags_are_left_alone(worker, saver, tag):
    with saver.region(tag=tag):
        own = torch.empty(8, device="cuda")
    worker.sleep(1)
    assert saver.stats()[tag].state == "active"
    assert own.data_ptr() not in allocator().pointer_to_data


def test_outside_code_reads_the_allocations(worker):
    worker.discard(("kv_cache",))
    allocations = allocator().pointer_to_data
    data = allocations[worker.cache.data_ptr()]
    assert (data.tag, data.handle[1], data.is_asleep) == ("kv_cache", 64 * MIB, True)
    assert allocator().get_current_usage() == sum(d.handle[1] for d in allocations.values())


def test_graphs_are_captured_into_a_tag_and_kept(worker, saver):
    from vllm.compilation.cudagraph_pool import capture_pool

    with (
        capture_pool(None, SimpleNamespace(use_cumem_cudagraph_pool=True)) as pool,
        torch.cuda.graph(torch.cuda.CUDAGraph(), pool=pool),
    ):
        constant = torch.empty(64, dtype=torch.uint8, device="cuda")
    constant.copy_(worker.values[:64])
    worker.sleep(2)
    assert saver.stats()["cudagraph"].state == "paused"
    worker.wake_up(["weights"])
    assert torch.equal(constant.cpu(), worker.values[:64])


def test_prepare_is_an_option(worker, monkeypatch):
    with mock.patch("tms_integrations._memory.prepare") as prepare:
        worker.compile_or_warm_up_model()
        prepare.assert_not_called()
        monkeypatch.setenv("TMS_PREPARE", "yes")
        worker.compile_or_warm_up_model()
    assert prepare.call_args.args[0]["weights"] == "host"
    assert "kv_cache" not in prepare.call_args.args[0]


def test_the_host_budget_is_set_by_a_variable(worker, saver, monkeypatch):
    monkeypatch.setenv("TMS_HOST_LIMIT", "12MiB")
    worker.sleep(1)
    weights = saver.stats()["weights"]
    assert weights.host_bytes <= 12 * MIB <= weights.disk_bytes
    worker.wake_up()
    assert worker.model.intact() == EVERYTHING


def test_a_wake_on_a_full_gpu_stays_asleep_and_works_later(worker, saver, fake, monkeypatch):
    worker.sleep(1)
    leave_free(fake, 60 * MIB)
    with pytest.raises(errors.OutOfMemoryError):
        worker.wake_up()
    assert paused(saver) == TAGS
    monkeypatch.setenv("TMS_RESUME_TIMEOUT", "60")
    threading.Timer(0.2, fake.set_neighbour, [0]).start()
    worker.wake_up()
    assert worker.model.intact() == EVERYTHING


def test_the_same_holds_for_the_cache_that_vllm_maps_itself(worker, saver, fake, monkeypatch):
    cache = add_extensible_cache(worker, 512 * MIB)
    worker.sleep(1)
    leave_free(fake, 400 * MIB)
    with pytest.raises(errors.OutOfMemoryError, match="512"):
        worker.wake_up()
    assert paused(saver) == TAGS and cache.physical_bytes == 0
    monkeypatch.setenv("TMS_RESUME_TIMEOUT", "60")
    threading.Timer(1, fake.set_neighbour, [0]).start()
    worker.wake_up()
    assert cache.physical_bytes == 512 * MIB and worker.model.intact() == EVERYTHING


def test_a_failed_sleep_leaves_the_worker_whole(worker, saver, monkeypatch, tmp_path):
    cache = add_extensible_cache(worker, 16 * MIB)
    break_backups(monkeypatch, tmp_path)
    with pytest.raises(errors.BackupError):
        worker.sleep(1)
    assert paused(saver) == set() and cache.physical_bytes == 16 * MIB


def test_a_neighbour_that_takes_more_than_we_free_fails_no_sleep(worker, saver, fake, monkeypatch):
    backend = worker.sleep_mode_backend
    suspend = backend.suspend
    monkeypatch.setattr(backend, "suspend", lambda *args: (suspend(*args), leave_free(fake, 0)))
    worker.sleep(1)
    assert paused(saver) == TAGS


def test_shutdown_gives_memory_back_and_another_engine_can_start(worker, saver):
    worker.sleep(1)
    del worker.cache
    allocator().release_pools()
    assert saver.stats()["kv_cache"].size_bytes == 0
    with start_worker()._maybe_get_memory_pool_context("kv_cache"):
        assert torch.empty(8, device="cuda").data_ptr() in allocator().pointer_to_data


def make_executor(rpc, worker, **parallel):
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    executor = object.__new__(UniProcExecutor)
    defaults = {"world_size": 1, "data_parallel_size": 1, "distributed_executor_backend": "uni"}
    executor.parallel_config = SimpleNamespace(**defaults | parallel)
    executor.model_config, executor.sleeping_tags = worker.model_config, set()
    executor.collective_rpc = rpc
    return executor


def calls_to(worker):
    def rpc(method, timeout=None, args=(), kwargs=None):
        from vllm.v1.serial_utils import run_method

        return [run_method(worker, method, args, kwargs or {})]

    return rpc


@pytest.fixture
def replicas(worker):
    """A server's front end over two replicas: the worker, and one whose hooks a test can fail."""
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.core import EngineCore

    cores = [object.__new__(EngineCore) for _ in range(2)]
    other = mock.Mock()
    for core, its_worker in zip(cores, (worker, other), strict=True):
        core.model_executor = make_executor(calls_to(its_worker), worker)

    async def call(utility, *args, engine):
        return getattr(engine, utility)(*args)

    def on_all(verb):
        return mock.AsyncMock(
            side_effect=lambda first, *_: [getattr(c.model_executor, verb)(first) for c in cores]
        )

    front = object.__new__(AsyncLLM)
    front.vllm_config = SimpleNamespace(
        model_config=worker.model_config, parallel_config=SimpleNamespace(data_parallel_size=2)
    )
    front.renderer, front.logger_manager = mock.AsyncMock(), None
    front.engine_core = mock.Mock(core_engines=cores, _call_utility_async=call)
    front.engine_core.sleep_async = on_all("sleep")
    front.engine_core.wake_up_async = on_all("wake_up")
    return front, other


def test_no_replica_sleeps_or_wakes_unless_all_can(replicas, worker, saver):
    front, other = replicas
    other._memory_saver.reserve_backup.side_effect = [errors.BackupError("no room"), None]
    other._memory_saver.take_memory.side_effect = [errors.OutOfMemoryError("no room"), None]
    with pytest.raises(errors.MemorySaverError, match=r"not asleep.*no room"):
        asyncio.run(front.sleep(1))
    assert paused(saver) == set()
    asyncio.run(front.sleep(1))
    with pytest.raises(errors.MemorySaverError, match=r"stays asleep.*no room"):
        asyncio.run(front.wake_up())
    asyncio.run(front.wake_up(["weights", "a tag that makes vLLM ignore the call"]))
    assert paused(saver) == TAGS
    asyncio.run(front.wake_up())
    assert paused(saver) == set() and worker.model.intact() == EVERYTHING
    assert len(asyncio.run(front.collective_rpc("memory_saver_stats"))) == 2


@pytest.mark.parametrize("awaited", [False, True])
def test_a_failed_backup_keeps_to_the_steps_that_nccl_takes_together(
    worker, saver, monkeypatch, tmp_path, awaited
):
    """An awaited engine has peers that it cannot ask. Else, the backup fails after its reserve."""
    steps = []
    worker.model_config.enable_nccl_comm_suspend = True
    communicator = SimpleNamespace(
        suspend=lambda: steps.append("suspend"), resume=lambda: steps.append("resume")
    )
    monkeypatch.setattr(
        "vllm.distributed.parallel_state._apply_to_device_comms", lambda act: act(communicator)
    )
    if awaited:
        executor = make_executor(calls_to(worker), worker, data_parallel_size=2)
    else:
        executor = make_executor(calls_to(worker), worker, world_size=2)
        monkeypatch.setattr(worker._memory_saver, "reserve_backup", lambda level: None)
    break_backups(monkeypatch, tmp_path)
    with pytest.raises(errors.MemorySaverError, match="BackupError"):
        executor.sleep(1)
    assert steps == (["suspend"] if awaited else ["suspend", "resume"])
    executor.wake_up()
    assert steps == ["suspend", "resume"] and paused(saver) == set()


@pytest.mark.parametrize("switch", ["0", "1"])
def test_vllm_copies_our_variables_to_its_ray_actors(monkeypatch, switch):
    from vllm.ray import ray_env

    from tms_integrations.vllm import _plugin

    monkeypatch.setattr(ray_env, "DEFAULT_ENV_VAR_PREFIXES", set())
    monkeypatch.setattr(_plugin.patching, "apply", lambda *args: None)
    monkeypatch.setenv("TMS_PLUGIN", switch)
    _plugin.register.__wrapped__(plugin._SUPPORT)
    assert "TMS_PLUGIN" in ray_env.get_env_vars_to_copy()


def test_a_shrunk_segment_hides_no_memory_from_the_sizing_of_the_cache(worker):
    from vllm.utils.mem_utils import MemorySnapshot

    from tms_integrations.vllm._repairs import count_mapped_memory

    def hidden(measure):
        """What is in use, but that older releases count neither as tensors nor as outside torch."""
        torch.cuda.empty_cache()
        snapshot = MemorySnapshot(device="cuda:0", auto_measure=False)
        measure(snapshot)
        return snapshot.cuda_memory - snapshot.non_torch_memory - snapshot.torch_allocated

    measures = MemorySnapshot.measure, partial(count_mapped_memory, MemorySnapshot.measure)
    before = [hidden(measure) for measure in measures]
    with worker._maybe_get_memory_pool_context("weights"):
        torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
        worker.rest = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    plain, repaired = (hidden(one) - old for one, old in zip(measures, before, strict=True))
    assert plain >= 128 * MIB and repaired <= 0


def test_the_servers_metrics_include_the_workers(worker):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient
    from vllm.entrypoints.serve import instrumentator
    from vllm.v1.engine.async_llm import AsyncLLM

    async def ask(method, *_):
        return [getattr(worker, method)()]

    app = FastAPI()
    app.state.args = SimpleNamespace(enable_sleep_mode=True, enable_offline_docs=False)
    app.state.engine_client = object.__new__(AsyncLLM)
    app.state.engine_client.engine_core = mock.Mock(collective_rpc_async=ask)
    app.state.engine_client.vllm_config = worker.vllm_config
    instrumentator.register_instrumentator_api_routers(app)
    line = 'tms_tag_paused{tag="weights",worker="dp0-rank0"} '
    with TestClient(app) as client:
        assert line + "0.0" in client.get("/metrics").text
        assert 'tms_weights_valid{worker="dp0-rank0"} 1.0' in client.get("/metrics").text
        worker.sleep(2)
        assert line + "1.0" in client.get("/metrics").text
        assert 'tms_weights_valid{worker="dp0-rank0"} 0.0' in client.get("/metrics").text
        assert 'tms_undefined_parameters{worker="dp0-rank0"} 2.0' in client.get("/metrics").text
        del worker.memory_saver_stats
        assert line + "1.0" in client.get("/metrics").text
