"""The client against SGLang's own code, without a GPU and without the plugin.

Real: `Engine`, the HTTP app and its keys, the tokenizer manager's control calls, the request types,
the restricted unpickler, and the scheduler's and the runner's weight updaters.
Stood in for: the sockets between them, the model, and the scheduler's loop.
"""

import asyncio
import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests.rlhf.doubles import assert_holds, make_weights
from tests.rlhf.uvicorn_thread import serving
from tms_integrations.rlhf import Completion, Rollout, RolloutError

pytestmark = pytest.mark.sglang
KEYS = {"api_key": "user", "admin_api_key": "admin"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = make_weights(0)

    def load_weights(self, pairs):
        self.weights |= {name: tensor.clone() for name, tensor in pairs}


class Scheduler:
    """Answers the tokenizer manager on the spot."""

    def __init__(self, manager):
        from sglang.srt.managers.scheduler_components import weight_updater
        from sglang.srt.managers.tp_worker import TpModelWorker
        from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

        self.manager, self.model, self.idle = manager, Model(), True
        unused = ("update_model_fields", "recapture_cuda_graph", "get_model_runner", "model_config")
        runner = mock.MagicMock(model=self.model, device="cpu")
        runner.weight_updater = WeightUpdater(
            tp_rank=0,
            device="cpu",
            gpu_id=0,
            custom_weight_loaders={},
            get_model=lambda: self.model,
            **dict.fromkeys(unused),
        )
        worker = SimpleNamespace(
            model_runner=runner,
            weight_update_runners=lambda: [("target", runner)],
            deserialize_own_rank=lambda data: TpModelWorker.deserialize_own_rank(None, data),
        )
        self.updater = weight_updater.SchedulerWeightUpdaterManager(
            tp_worker=worker,
            draft_worker=None,
            memory_saver_adapter=mock.Mock(),
            flush_cache=lambda **options: True,
            is_fully_idle=lambda **options: self.idle,
            scheduler=mock.Mock(request_lists=dict),
        )

    def receive(self, request):
        from sglang.srt.managers import io_struct as io

        name = type(request).__name__
        handlers = {
            "ReleaseMemoryOccupationReqInput": self.updater.release_memory_occupation,
            "ResumeMemoryOccupationReqInput": self.updater.resume_memory_occupation,
            "BeginWeightUpdateReqInput": self.updater.begin_weight_update,
            "UpdateWeightsFromTensorReqInput": self.updater.update_weights_from_tensor,
            "EndWeightUpdateReqInput": self.updater.end_weight_update,
            "FlushCacheReqInput": lambda _: io.FlushCacheReqOutput(success=True),
            "UpdateWeightVersionReqInput": lambda _: io.UpdateWeightVersionReqOutput(),
            "GetInternalStateReq": lambda _: io.GetInternalStateReqOutput(
                internal_state=self.manager.server_args.resolved_dict()
            ),
        }
        if name == "UpdateWeightFromDiskReqInput":
            self.model.load_weights(
                load_file(f"{request.model_path}/model-00001.safetensors").items()
            )
            answer(self.manager, io.UpdateWeightFromDiskReqOutput(success=True, message=""))
        elif name in handlers:
            answer(self.manager, handlers[name](request))


def answer(manager, reply):
    if type(reply).__name__ == "UpdateWeightFromDiskReqOutput":
        manager.model_update_result.set_result(reply)
    else:
        communicator = manager._control_communicator_by_type[type(reply)]
        asyncio.get_running_loop().call_soon(communicator.handle_recv, reply)


def make_engine(manager, stack):
    from sglang.srt.entrypoints.engine import Engine

    engine = Engine.__new__(Engine)
    engine.tokenizer_manager, engine.server_args = manager, manager.server_args
    engine.loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
    return engine


def make_manager(args, receive):
    from sglang.srt.managers import tokenizer_manager as module
    from sglang.srt.sampling.sampling_params import SamplingParams

    async def generate_request(request, http_request):
        request.normalize_batch_and_arguments()
        count = SamplingParams(**request.sampling_params[0]).max_new_tokens
        assert all(request.return_logprob)
        info = {
            "finish_reason": {"type": "length"},
            "output_token_logprobs": [(-1.0, 9, None)] * count,
        }
        yield [{"meta_info": info} for _ in request.input_ids]

    manager = module.TokenizerManager.__new__(module.TokenizerManager)
    vars(manager).update(
        server_args=args,
        startup_time={},
        model_path=args.model_path,
        served_model_name="model",
        is_generation=True,
        model_config=None,
        mm_processor=None,
        tokenizer_ipc_name=None,
        elastic_worker_count=1,
        is_pause_cond=asyncio.Condition(),
        model_update_lock=module.RWLock(),
        _result_dispatcher=module.TypeBasedDispatcher([]),
        _dispatch_to_scheduler=receive,
        event_loop=None,
        asyncio_tasks=set(),
        is_healthy=lambda: True,
        _async_dispatch_to_scheduler=mock.AsyncMock(),
        _refuse_continue_during_checkpoint=mock.AsyncMock(),
        auto_create_handle_loop=lambda: None,
        abort_request=lambda abort_all: None,
        generate_request=generate_request,
    )
    manager.is_pause = False
    manager.init_communicators()
    return manager


@pytest.fixture(params=["Engine", "server"])
def real(request, cpu_ipc, monkeypatch):
    # Where it sees a GPU, SGLang imports kernel packages that cannot load without one.
    with mock.patch("torch.cuda.is_available", return_value=False):
        from sglang.srt import runtime_context
        from sglang.srt.entrypoints import http_server
        from sglang.srt.managers.scheduler_components import weight_updater
        from sglang.srt.server_args import ServerArgs
        from sglang.srt.utils import patch_torch

    monkeypatch.setattr(weight_updater, "control_request_barrier", lambda: None)
    monkeypatch.setattr(weight_updater, "control_request_all_gather_object", lambda each: [each])
    monkeypatch.setattr(patch_torch, "_device_from_maybe_uuid", {"uuid-0": 0, 0: 0}.__getitem__)
    monkeypatch.setattr(http_server, "build_model_info_fields", lambda *args: {})
    args = ServerArgs(
        model_path="dummy", enable_memory_saver=True, enable_weights_cpu_backup=True, **KEYS
    )
    runtime_context.publish(args, role="test")
    with contextlib.ExitStack() as stack:
        stack.callback(runtime_context.reset_context)
        parallel = runtime_context.get_parallel()
        stack.enter_context(
            parallel.override(tp_rank=0, pp_rank=0, tp_group=mock.Mock(world_size=1))
        )
        manager = make_manager(args, lambda request: scheduler.receive(request))
        scheduler = Scheduler(manager)
        if request.param == "Engine":
            engine = make_engine(manager, stack)
        else:
            state = http_server._GlobalState(manager, None, {})
            monkeypatch.setattr(http_server, "_global_state", state)
            chat = SimpleNamespace(supports_inline_system=0, supports_mistral_common_thinking=0)
            http_server.app.state.openai_serving_chat = chat
            engine = stack.enter_context(serving(http_server.app))
        yield SimpleNamespace(engine=engine, manager=manager, scheduler=scheduler)


@pytest.mark.parametrize("transport", ["ipc", "disk"])
def test_a_step(real, transport, tmp_path):
    size = 8192 if transport == "ipc" else "1MiB"
    options = {"transport": transport, "checkpoint_dir": tmp_path, "bucket_size": size}
    rollout = Rollout(real.engine, **options, **KEYS)
    weights = make_weights(1) | {"scalar": torch.tensor(3), "half": torch.randn(3, 5).bfloat16()}
    with rollout.step(weights):
        assert real.scheduler.updater.offload_tags == {"weights", "kv_cache", "cuda_graph"}
        assert real.manager.is_pause
    assert_holds(real.scheduler.model, weights)
    assert not real.scheduler.updater.offload_tags and not real.manager.is_pause
    completions = rollout.generate([[1, 2], [3]], max_new_tokens=2, temperature=0.5)
    assert completions == [Completion([9, 9], [-1.0, -1.0])] * 2


@pytest.mark.parametrize("real", ["Engine"], indirect=True)
@pytest.mark.parametrize("made_in_the_loop", [False, True])
def test_calls_from_a_running_event_loop(real, made_in_the_loop):
    def generate():
        return Rollout(real.engine).generate([[1]], max_new_tokens=1, n=2)

    async def main():
        if made_in_the_loop:
            real.engine.loop = asyncio.get_running_loop()
        assert generate() == [Completion([9], [-1.0])] * 2
        real.manager.event_loop = asyncio.get_running_loop()  # as after an await of the engine
        with pytest.raises(RolloutError, match="to_thread"):
            generate()
        assert len(await asyncio.to_thread(generate)) == 2

    asyncio.run(main())


def test_a_refusal_comes_in_sglangs_words(real):
    rollout = Rollout(real.engine, **KEYS)
    real.scheduler.idle = False
    with pytest.raises(RolloutError, match="requests are still running or queued"):
        rollout.release_memory_occupation("kv_cache")
    rollout.resume_memory_occupation()
    assert not real.manager.is_pause


def test_a_session_left_open_does_not_stop_a_push(real):
    from sglang.srt.managers.io_struct import BeginWeightUpdateReqInput

    assert real.scheduler.updater.begin_weight_update(BeginWeightUpdateReqInput()).success
    Rollout(real.engine, **KEYS).update_weights(make_weights(1))
    assert_holds(real.scheduler.model, make_weights(1))


@pytest.mark.parametrize("real", ["server"], indirect=True)
def test_the_admin_routes_want_the_admin_key(real):
    with pytest.raises(RolloutError, match=r"401.*admin_api_key"):
        Rollout(real.engine, api_key="user").release_memory_occupation()
    assert not real.manager.is_pause
