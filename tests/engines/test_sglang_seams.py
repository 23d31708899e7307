"""The plugin inside the real SGLang's loader, handlers and request types, with no model running."""

import asyncio
import dataclasses
import gc
import logging
import os
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.engines.contents import MIB, Model
from tests.support import free_bytes_after_reclaiming
from tms_integrations import errors
from tms_integrations import sglang as plugin

pytestmark = [pytest.mark.sglang, pytest.mark.fake]

ALL = {"weights", "kv_cache", "cuda_graph"}
EVERYTHING = {"small", "buffer", "plain", "large"}


@pytest.fixture(scope="module")
def srt():
    """SGLang as a scheduler process has it, after its plugins have loaded."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SGLANG_HOST_IP", "127.0.0.1")
        patch.setenv("SGLANG_MEMORY_SAVER_CUDA_GRAPH", "1")
        # Where it sees a GPU, SGLang imports kernel packages that cannot load without one.
        with mock.patch("torch.cuda.is_available", return_value=False):
            from sglang.srt import runtime_context
            from sglang.srt.managers import io_struct, scheduler
            from sglang.srt.plugins import load_plugins
            from sglang.srt.server_args import ServerArgs
            from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter

            load_plugins()
            ranks = runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
            runtime_context.publish(ServerArgs(model_path="dummy"), role="scheduler", ranks=ranks)
        alone = SimpleNamespace(world_size=1, cpu_group=None, rank_in_group=0)
        patch.setattr(
            "sglang.srt.distributed.communication_op._control_request_groups", lambda: [alone]
        )
        with runtime_context.get_parallel().override(tp_group=alone):
            yield SimpleNamespace(
                io=io_struct, scheduler=scheduler, create=TorchMemorySaverAdapter.create
            )


class Engine:
    """Real handlers around a small model and KV cache."""

    def __init__(self, srt):
        self._io = srt.io
        self.adapter = srt.create(enable=True)
        with self.adapter.region("weights", enable_cpu_backup=True):
            self.model = Model()
        with self.adapter.region("kv_cache"):
            self.cache = torch.empty(64, MIB, dtype=torch.uint8, device="cuda")
        self.runner = mock.Mock(model=self.model, req_to_token_pool=mock.MagicMock())
        self.runner.weight_updater.load_rejection.return_value = None
        worker = mock.Mock(model_runner=self.runner)
        worker.weight_update_runners.return_value = [("target", self.runner)]
        self.updater = srt.scheduler.SchedulerWeightUpdaterManager(
            tp_worker=worker,
            draft_worker=None,
            memory_saver_adapter=self.adapter,
            flush_cache=lambda **_: True,
            is_fully_idle=lambda **_: True,
        )
        scheduler = mock.Mock(weight_updater=self.updater, enable_lora=False)
        srt.scheduler.Scheduler.init_request_dispatcher(scheduler)

    def release(self, tags=None):
        return self.updater.release_memory_occupation(
            self._io.ReleaseMemoryOccupationReqInput(tags=tags)
        )

    def resume(self, tags=None):
        """Through the wire format and the tokenizer manager's side of the call."""
        from sglang.srt.managers.communicator import FanOutCommunicator

        def send(request):
            wire = self._io.msgpack_encode(self.updater.resume_memory_occupation(request))
            asyncio.get_running_loop().call_soon(call.handle_recv, self._io.msgpack_decode(wire))

        call = FanOutCommunicator(send, fan_out=1)
        asyncio.run(call(self._io.ResumeMemoryOccupationReqInput(tags=tags)))


@pytest.fixture
def engine(srt, fake, monkeypatch):
    monkeypatch.setenv("TMS_RESUME_TIMEOUT", "0")
    engine = Engine(srt)
    gc.collect()  # Earlier tests' engines would count towards the tags.
    yield engine
    monkeypatch.undo()
    fake.set_neighbour(0)
    engine.resume()
    vars(engine).clear()


def paused(saver):
    return {tag for tag, stats in saver.stats().items() if stats.state == "paused"} & ALL


def leave_free(fake, nbytes):
    fake.set_neighbour(free_bytes_after_reclaiming() - nbytes)


@pytest.fixture
def undecided():
    from tms_integrations.sglang._plugin import _our_adapter

    # The decision is cached for the process, so these tests make it afresh without the cache.
    return lambda: _our_adapter.__wrapped__(plugin._SUPPORT)


def test_the_entry_point_swaps_only_the_real_adapter(srt):
    assert type(srt.create(enable=True)).__module__.startswith("tms_integrations")
    assert srt.create(True) is srt.create(enable=True)
    assert type(srt.create(enable=False)).__module__.startswith("sglang")
    assert plugin.status().takes_effect


def test_our_adapter_has_all_of_sglangs_interface(srt):
    interface = {name for name in vars(type(srt.create(enable=False))) if name[0] != "_"}
    assert interface <= set(dir(srt.create(enable=True)))


def test_subprocesses_get_no_preload(srt):
    before = dict(os.environ)
    with srt.create(enable=True).configure_subprocess():
        assert dict(os.environ) == before


def test_the_switch_and_other_platforms_leave_sglangs_saver(srt, undecided, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setenv("TMS_PLUGIN", "off")
        assert undecided() is None
    monkeypatch.setattr(torch.version, "cuda", None)
    assert undecided() is None
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_another_release_is_refused_loudly(srt, undecided, monkeypatch, caplog):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "2.3.4")
    assert undecided() is None
    (record,) = caplog.records
    assert record.levelno == logging.ERROR
    assert "SGLang 2.3.4" in record.message and "1.0.x" in record.message


def test_a_missing_seam_is_refused_loudly(srt, undecided, monkeypatch, caplog):
    release = srt.scheduler.SchedulerWeightUpdaterManager.release_memory_occupation
    monkeypatch.delattr(srt.scheduler.Scheduler, "get_internal_state")
    assert undecided() is None
    assert "get_internal_state" in caplog.text and "SGLang 1.0" in caplog.text
    assert srt.scheduler.SchedulerWeightUpdaterManager.release_memory_occupation is release


@pytest.mark.parametrize("cause", ["switch", "target"])
def test_with_the_switch_off_or_a_target_missing_nothing_is_patched(
    srt, monkeypatch, caplog, cause
):
    from sglang.srt.managers.communicator import FanOutCommunicator
    from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter

    from tms_integrations.sglang import _plugin

    support, missing = plugin._SUPPORT, "sglang.srt.managers.scheduler:Scheduler.renamed"
    if cause == "switch":
        monkeypatch.setenv("TMS_PLUGIN", "0")
    else:
        support = dataclasses.replace(support, targets=lambda _: [missing])
    before = TorchMemorySaverAdapter.create, FanOutCommunicator.queueing_call
    _plugin.register(support)
    assert (TorchMemorySaverAdapter.create, FanOutCommunicator.queueing_call) == before
    assert (missing in caplog.text) == (missing in support.status().reason) == (cause == "target")


def test_the_shared_graph_pool_is_ours_and_survives(engine, saver):
    from sglang.srt.model_executor.runner_utils.pool import get_or_create_global_graph_memory_pool

    pool = get_or_create_global_graph_memory_pool(torch.cuda)
    assert pool == saver.graph_pool("cuda_graph")
    with torch.cuda.graph(torch.cuda.CUDAGraph(), pool=pool):  # As runners without the adapter do.
        constant = torch.empty(8, dtype=torch.uint8, device="cuda")
    with engine.adapter.cuda_graph(
        cuda_graph=torch.cuda.CUDAGraph(),
        pool=pool,
        stream=torch.cuda.Stream(),
        capture_error_mode="global",
        tag="cuda_graph",
        enable_cpu_backup=True,
    ):
        torch.empty(8, device="cuda")
    constant.copy_(torch.arange(8, dtype=torch.uint8))
    assert engine.release(["cuda_graph"]).success
    assert saver.stats()["cuda_graph"].device_bytes == 0 < saver.stats()["cuda_graph"].size_bytes
    engine.resume()
    assert constant.cpu().tolist() == list(range(8))


def test_release_and_resume_by_tag(engine, saver, fake, caplog):
    caplog.set_level(logging.INFO, "tms_integrations.sglang")
    awake = fake.used()
    assert engine.release().success
    assert paused(saver) >= {"weights", "kv_cache"}
    assert awake - fake.used() >= 86 * MIB
    engine.resume(["weights"])
    assert "kv_cache" in paused(saver) and engine.model.intact() == EVERYTHING
    engine.resume()
    assert paused(saver) == engine.updater.offload_tags == set()
    assert caplog.text.count("released") == 1
    assert "released kv_cache (64" in caplog.text and "resumed weights (" in caplog.text


def test_a_busy_engine_releases_nothing(engine, saver):
    engine.updater.is_fully_idle = lambda **_: False
    assert not engine.release().success
    assert paused(saver) == set()


def test_the_backup_is_prepared_once_the_engine_is_up(srt, monkeypatch):
    with mock.patch("tms_integrations._memory.prepare") as prepare:
        Engine(srt)
        prepare.assert_called_once_with({"cuda_graph": "host", "weights": None})
        prepare.reset_mock()
        monkeypatch.setenv("TMS_PREPARE", "0")
        Engine(srt)
        prepare.assert_not_called()


def test_the_disk_tier_is_chosen_by_a_variable(srt, saver, monkeypatch):
    monkeypatch.setenv("TMS_BACKUP", "disk")
    engine = Engine(srt)
    engine.release(["weights"])
    on_disk = saver.stats()["weights"].disk_bytes
    engine.resume()
    assert on_disk >= 24 * MIB and engine.model.intact() == EVERYTHING


def test_parameters_can_be_left_out_of_the_backup(engine, saver):
    engine.release(["weights", plugin.DISCARD_PARAMETERS])
    assert saver.stats()["weights"].last_move_bytes <= 4 * MIB
    engine.resume()
    assert engine.model.intact() >= {"buffer", "plain"}
    assert "large" not in engine.model.intact()


def test_a_full_gpu_is_reported_and_a_retry_works(engine, saver, fake):
    engine.release()
    released = paused(saver)
    leave_free(fake, 48 * MIB)  # Enough for the weights alone.
    with pytest.raises(errors.OutOfMemoryError, match="kv_cache") as failure:
        engine.resume()
    assert failure.value.status_code == 503
    assert paused(saver) == released and engine.updater.offload_tags == ALL
    fake.set_neighbour(0)
    engine.resume()
    assert engine.model.intact() == EVERYTHING


def test_the_rust_front_end_is_sent_a_failed_resume_as_an_error(srt, engine, fake):
    scheduler, request = mock.Mock(), srt.io.ResumeMemoryOccupationReqInput(rid="7")
    engine.release()
    leave_free(fake, 0)
    reply = engine.updater.resume_memory_occupation(request)
    srt.scheduler.Scheduler.send_control_output(scheduler, reply, request)
    scheduler.rust_server.push_control_output.assert_not_called()
    rid, message = scheduler.rust_server.server.push_error.call_args.args
    assert rid == "7" and "OutOfMemoryError" in message


def test_a_resume_waits_for_memory(engine, fake, monkeypatch):
    monkeypatch.setenv("TMS_RESUME_TIMEOUT", "60")
    engine.release()
    leave_free(fake, 0)
    threading.Timer(0.2, fake.set_neighbour, [0]).start()
    engine.resume()
    assert engine.model.intact() == EVERYTHING


def test_a_rank_that_the_others_cannot_hear_waits_beyond_the_timeout(engine, fake, monkeypatch):
    monkeypatch.setattr("tms_integrations.sglang._stages.is_control_broadcast_local", lambda: True)
    engine.release()
    leave_free(fake, 0)
    threading.Timer(1.5, fake.set_neighbour, [0]).start()
    engine.resume()
    assert engine.model.intact() == EVERYTHING


def test_a_backup_that_cannot_be_made_leaves_the_engine_serving(
    engine, saver, monkeypatch, tmp_path
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TMS_HOST_LIMIT", "1MiB")
    monkeypatch.setenv("TMS_DISK_BACKUP_DIR", str(tmp_path / "file" / "folder"))
    reply = engine.release()
    assert not reply.success and "BackupError" in reply.message
    assert paused(saver) == engine.updater.offload_tags == set()
    assert engine.model.intact() == EVERYTHING


def test_a_checkpoint_restore_learns_of_a_full_gpu(srt, engine, fake):
    manager = srt.scheduler.SchedulerCheckpointManager(
        enable_memory_saver=True,
        offload_tags=engine.updater.offload_tags,
        is_engine_paused=None,
        is_fully_idle=None,
        release_memory_occupation=engine.updater.release_memory_occupation,
        resume_memory_occupation=engine.updater.resume_memory_occupation,
        all_gather_object=None,
        send_output=None,
    )
    assert manager._release() is None
    leave_free(fake, 0)
    assert "kv_cache" in manager._resume()


def test_a_tensor_that_cannot_be_loaded_is_answered(srt, engine, monkeypatch):
    from sglang.srt.managers.scheduler_components.weight_updater import _WeightUpdateSession

    monkeypatch.setattr(engine.updater, "scheduler", mock.Mock())
    engine.updater._session = _WeightUpdateSession(selector="all")
    load = engine.runner.weight_updater.update_weights_from_tensor
    request = srt.io.UpdateWeightsFromTensorReqInput(
        serialized_named_tensors=[b""], load_format="flattened_bucket"
    )
    load.side_effect = AssertionError("wrong shape")
    reply = engine.updater.update_weights_from_tensor(request)
    assert (reply.success, reply.message) == (False, "AssertionError: wrong shape")

    load.side_effect, load.return_value = None, (True, "Success")
    assert engine.updater.update_weights_from_tensor(request).success


def test_server_info_carries_the_table(srt, engine):
    scheduler = mock.Mock()
    reply = srt.io.GetInternalStateReqOutput(internal_state={})
    scheduler.internal_state.get_internal_state.return_value = reply
    engine.release(["kv_cache"])
    srt.scheduler.Scheduler.get_internal_state(scheduler, srt.io.GetInternalStateReq())
    report = srt.io.msgpack_decode(srt.io.msgpack_encode(reply)).internal_state["memory_saver"]
    assert report["worker"] == "dp0-rank0"
    assert report["tags"]["kv_cache"]["state"] == "paused"
    assert "kv_cache" in report["table"]


@pytest.mark.parametrize(
    ("release", "changes", "cause"),
    [
        ((1, 0), {"pp_size": 2, "dp_size": 2}, None),
        ((0, 5, 23), {"pp_size": 2}, "--pp-size"),
        ((1, 0), {"enable_weights_cpu_backup": False}, "before SGLang loaded its plugins"),
        ((1, 0), {"tp_size": 2, "attn_dp_size": 2}, "attention data parallelism"),
        ((1, 0), {"disaggregation_mode": "decode"}, "disaggregation"),
        ((1, 0), {"nnodes": 2}, "--nnodes"),
        ((1, 0), {"weight_cache_mode": "client"}, "--weight-cache-mode"),
    ],
)
def test_set_ups_that_cannot_idle_are_named(srt, release, changes, cause):
    from sglang.srt.server_args import ServerArgs

    from tms_integrations.sglang import _releases
    from tms_integrations.sglang._idle.launch import _conflicts

    features = _releases.features(release)
    flags = {"enable_memory_saver": True, "enable_weights_cpu_backup": True} | changes
    found = list(_conflicts(features.arguments(ServerArgs(model_path="dummy", **flags)), features))
    assert [cause in one for one in found] == ([True] if cause else [])


def test_a_server_expects_its_warm_up_a_little_beyond_a_clients_request(monkeypatch):
    from tms_integrations.sglang._idle import warm_up

    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(warm_up, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    warm_up.announce(False)
    assert not warm_up.WarmUp().is_expected()
    warm_up.announce(True)
    overtaken, forgotten = warm_up.WarmUp(), warm_up.WarmUp()
    overtaken.saw_request()
    expected = []
    for clock.now in (102.0, 110.0, 161.0):
        expected.append((overtaken.is_expected(), forgotten.is_expected()))
    assert expected == [(True, True), (False, True), (False, False)]


def test_only_sglangs_sizing_counts_spared_neighbours_as_free(srt):
    from sglang.srt.utils import get_available_gpu_memory

    from tms_integrations.sglang._idle import sizing

    gib, free = get_available_gpu_memory("cuda", 0), torch.cuda.mem_get_info()
    with sizing.counting_as_free(3 << 30):
        assert get_available_gpu_memory("cuda", 0) == gib + 3
        assert torch.cuda.mem_get_info() == free
    assert get_available_gpu_memory("cuda", 0) == gib
