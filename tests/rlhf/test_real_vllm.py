"""The client against vLLM's own code, without a GPU and without the plugin.

Real: `LLM`, the HTTP routes and their error handlers, the core's and the executor's sleep and wake,
the worker's update session, the IPC transfer engine, and the layerwise reload, which keeps views of
a bucket until a layer is whole. Stood in for: the sockets, the model, and the scheduler's loop.
"""

import contextlib
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests.rlhf.doubles import make_weights
from tests.rlhf.uvicorn_thread import serving
from tms_integrations.rlhf import Completion, Rollout, RolloutError

pytestmark = pytest.mark.vllm


class Model(torch.nn.Module):
    """Each layer fuses three of the checkpoint's tensors, as attention does with q, k and v."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Module() for _ in range(2))
        for layer in self.layers:
            layer.weight = torch.nn.Parameter(torch.zeros(3, 16, 64), requires_grad=False)
            layer.weight.weight_loader = self.load_part

    @staticmethod
    def load_part(param, loaded_weight, part):
        param.data[part].copy_(loaded_weight)

    def load_weights(self, pairs):
        for name, tensor in pairs:
            if not name.startswith("layer"):
                raise ValueError(f"There is no parameter named {name!r}")
            layer, part = divmod(int(name[5]), 3)
            weight = self.layers[layer].weight
            weight.weight_loader(weight, tensor, part)

    def holds(self, weights):
        fused = torch.cat([layer.weight for layer in self.layers])
        return torch.equal(fused, torch.stack(list(weights.values())))


def bare(kind, **attributes):
    """An object of a real class, without the constructor that needs a GPU."""
    made = kind.__new__(kind)
    vars(made).update(attributes)
    return made


def make_executor(config, model):
    from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine
    from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
    from vllm.v1.executor.uniproc_executor import UniProcExecutor
    from vllm.v1.worker.gpu_worker import Worker
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def reload_weights(iterator, path, is_checkpoint_format):
        model.load_weights(load_file(f"{path}/model-00001.safetensors").items())

    record_metadata_for_reloading(model)
    device = SimpleNamespace(index=0)
    runner = mock.Mock(extensible_kv_cache=None, reload_weights=reload_weights)
    worker = bare(
        Worker,
        vllm_config=config,
        model_runner=runner,
        weight_transfer_engine=IPCWeightTransferEngine(None, config, device, model),
        sleep=mock.create_autospec(partial(Worker.sleep, None)),
        wake_up=mock.Mock(),
        synchronize_device=lambda: None,
        _weight_update_active=False,
        _weight_update_is_draft=False,
        _kv_cache_reclaimable=False,
        _incomplete_weight_updates=set(),
        _weight_update_kv_cache_loan=contextlib.ExitStack(),
    )

    wrapper = bare(WorkerWrapperBase, worker=worker)

    def rpc(method, timeout=None, args=(), kwargs=None):
        return [getattr(wrapper, method)(*args, **kwargs or {})]

    worker.discard = mock.Mock()
    parallel = SimpleNamespace(world_size=1)
    return worker, bare(
        UniProcExecutor,
        model_config=config.model_config,
        sleeping_tags=set(),
        collective_rpc=rpc,
        parallel_config=parallel,
    )


def make_core(executor):
    from vllm.v1.engine import core

    scheduler = mock.Mock(pause_state=core.PauseState.UNPAUSED, has_requests=lambda: False)
    scheduler.set_pause_state = partial(setattr, scheduler, "pause_state")
    return bare(
        core.EngineCore,
        scheduler=scheduler,
        model_executor=executor,
        batch_queue=None,
        reset_mm_cache=mock.Mock(),
        reset_encoder_cache=mock.Mock(),
        _checkpoint_state=core.CheckpointState.RUNNING,
        _set_kv_cache_reclaimable=mock.Mock(),
        _set_kv_connector_handshake_metadata=mock.Mock(),
    )


def make_llm(config, core):
    from vllm import LLM
    from vllm.v1.engine.llm_engine import LLMEngine

    engine = bare(
        LLMEngine,
        vllm_config=config,
        engine_core=core,
        renderer=mock.Mock(),
        logger_manager=None,
        has_unfinished_requests=lambda: False,
    )
    return bare(LLM, llm_engine=engine)


class AsyncCore:
    """What `AsyncLLM` expects of the core's client."""

    def __init__(self, core):
        self._core = core

    def __getattr__(self, name):
        return mock.AsyncMock(side_effect=getattr(self._core, name.removesuffix("_async")))

    async def pause_generation_async(self, mode, clear_cache):
        self._core.pause_scheduler("abort", clear_cache)

    def shutdown(self, timeout=None):
        pass


def make_app(config, core):
    from fastapi import FastAPI
    from vllm.entrypoints.rl.factories import register_rl_api_routers
    from vllm.entrypoints.serve import register_vllm_dev_api_routers
    from vllm.entrypoints.serve.exception_handling.register import init_exception_handler
    from vllm.entrypoints.serve.instrumentator import basic
    from vllm.v1.engine.async_llm import AsyncLLM

    app = FastAPI()
    app.include_router(basic.router)
    for register in (
        register_vllm_dev_api_routers,
        register_rl_api_routers,
        init_exception_handler,
    ):
        register(app)
    renderer = mock.Mock(clear_mm_cache_async=mock.AsyncMock())
    app.state.engine_client = bare(
        AsyncLLM,
        vllm_config=config,
        engine_core=AsyncCore(core),
        renderer=renderer,
        logger_manager=None,
    )
    app.state.vllm_config = config
    app.state.args = SimpleNamespace(log_error_stack=False)
    return app


@pytest.fixture(scope="module")
def model_config(tmp_path_factory):
    from transformers import LlamaConfig
    from vllm.config import ModelConfig

    folder = tmp_path_factory.mktemp("model")
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    return ModelConfig(str(folder), skip_tokenizer_init=True, dtype="bfloat16")


@pytest.fixture(params=["LLM", "server"])
def real(request, model_config, cpu_ipc, monkeypatch):
    from vllm.config import DeviceConfig, VllmConfig, WeightTransferConfig
    from vllm.entrypoints.serve.dev.server_info import api_router as server_info

    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)
    if torch.cuda.is_available():
        torch.cuda.init()  # It would fail later, on the properties below.
    # The worker's GPU is not the trainer's.
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: mock.Mock(uuid="uuid-1"))
    monkeypatch.setattr(server_info, "_get_system_env_info_cached", dict)
    transfer = WeightTransferConfig(backend="ipc")
    config = VllmConfig(device_config=DeviceConfig("cpu"), weight_transfer_config=transfer)
    config.model_config = model_config
    model_config.enable_sleep_mode = True
    model = Model()
    worker, executor = make_executor(config, model)
    core = make_core(executor)
    with contextlib.ExitStack() as stack:
        if request.param == "LLM":
            engine = make_llm(config, core)
        else:
            engine = stack.enter_context(serving(make_app(config, core)))
        yield SimpleNamespace(engine=engine, config=config, core=core, worker=worker, model=model)


@pytest.mark.parametrize("transport", ["ipc", "disk"])
def test_a_step(real, transport, tmp_path):
    size = 8192 if transport == "ipc" else "1MiB"
    rollout = Rollout(real.engine, transport=transport, checkpoint_dir=tmp_path, bucket_size=size)
    with rollout.step(make_weights(1)):
        assert real.core.model_executor.sleeping_tags == {"weights", "kv_cache"}
    real.worker.sleep.assert_called_once_with(level=1)  # since nothing could verify the push
    assert real.model.holds(make_weights(1))
    assert not real.core.is_sleeping() and not real.worker.has_incomplete_weight_update()


def test_tag_by_tag_the_scheduler_stays_paused_until_the_last(real):
    rollout = Rollout(real.engine)
    for tag in ("kv_cache", "weights", "cuda_graph"):
        rollout.release_memory_occupation(tag)
    real.worker.discard.assert_called_once_with(("kv_cache",))
    real.worker.sleep.assert_called_once_with(level=1)
    for tag in ("kv_cache", "weights", "cuda_graph"):
        assert real.core.is_scheduler_paused()
        rollout.resume_memory_occupation(tag)
    assert not real.core.is_sleeping()


def test_a_retry_is_not_confused_by_the_half_loaded_layer_of_a_rejected_push(real):
    rollout = Rollout(real.engine, bucket_size=4096)
    pairs = list(make_weights(1).items())
    with pytest.raises(RolloutError, match="no parameter named 'typo'"):
        rollout.update_weights([*pairs[:4], ("typo", pairs[4][1])])
    assert real.core.is_scheduler_paused()
    real.core.scheduler.reset_prefix_cache.reset_mock()
    rollout.update_weights(make_weights(2))
    assert real.model.holds(make_weights(2)) and not real.core.is_sleeping()
    real.core.scheduler.reset_prefix_cache.assert_called_once_with(False, True)


def test_how_the_engine_was_started_is_read_from_it(real, monkeypatch):
    real.config.weight_transfer_config = None
    real.config.model_config.enable_sleep_mode = False
    monkeypatch.delenv("VLLM_ALLOW_INSECURE_SERIALIZATION")
    rollout = Rollout(real.engine)
    with pytest.raises(RolloutError, match=r"weight-transfer-config.*INSECURE_SERIALIZATION"):
        rollout.update_weights(make_weights(1))
    with pytest.raises(RolloutError, match="--enable-memory-saver"):
        rollout.release_memory_occupation()


@pytest.mark.parametrize("real", ["LLM"], indirect=True)
def test_generate_offline(real):
    from vllm import LLM, CompletionOutput
    from vllm.logprobs import Logprob

    output = CompletionOutput(0, "", [9], None, [{9: Logprob(-1.0)}], finish_reason="length")
    generate = mock.create_autospec(LLM.generate, return_value=[mock.Mock(outputs=[output])])
    real.engine.generate = partial(generate, real.engine)
    assert Rollout(real.engine).generate([[1]], max_new_tokens=1) == [Completion([9], [-1.0])]
    sampling = generate.call_args.args[2]
    assert (sampling.max_tokens, sampling.logprobs) == (1, 0)


def test_generate_speaks_the_completions_protocol():
    from vllm.entrypoints.openai.completion import protocol

    from tms_integrations._engines.client.protocol import Request
    from tms_integrations.vllm.client import ServerClient

    def post(route, read, body):
        request = protocol.CompletionRequest(**body)
        assert not request.model_extra and request.return_token_ids
        logprobs = protocol.CompletionLogProbs(token_logprobs=[-1.0])
        fields = {"token_ids": [9], "logprobs": logprobs, "finish_reason": "length"}
        spans = [{"version": "4", "start": 0, "end": 1}]
        choice = protocol.CompletionResponseChoice(
            index=0, text="", weight_versions=spans, **fields
        )
        return read({"choices": [choice.model_dump()]})

    client = ServerClient(SimpleNamespace(post=post))
    (completion,) = client.generate([[1]], Request(1, 1, {"ignore_eos": True}, 0))
    assert completion == Completion([9], [-1.0]) and completion.weights_version == 4
