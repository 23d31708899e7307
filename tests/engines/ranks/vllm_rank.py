"""One worker of vLLM: its real sleep, update session, reload, loaders and process groups."""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import torch
import vllm.compilation.backends  # noqa: F401  It cannot load once the platform counts as CUDA.
from vllm import distributed
from vllm.config import (
    DeviceConfig,
    ModelConfig,
    ParallelConfig,
    VllmConfig,
    WeightTransferConfig,
    set_current_vllm_config,
)
from vllm.device_allocator.cumem import CuMemAllocator
from vllm.distributed.weight_transfer import ipc_engine
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import reload, utils
from vllm.model_executor.model_loader.reload import direct, inplace
from vllm.model_executor.models import llama
from vllm.platforms import PlatformEnum, current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.executor.multiproc_executor import WorkerProc
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import WorkerWrapperBase

from tests.engines.ranks.llama import Draft, LlamaRank
from tms_integrations import torch_memory_saver as saver

load_general_plugins()


class Attention(torch.nn.Module, AttentionLayerBase):
    """The real one needs a kernel package. It has no weights."""

    get_attn_backend = get_kv_cache_config = get_kv_cache_spec = None

    def __init__(self, *args, **kwargs):
        super().__init__()


def bare(kind, **attributes):
    made = kind.__new__(kind)
    vars(made).update(attributes)
    return made


class Rank(LlamaRank):
    logger_name = "vllm.tms_integrations"

    def __init__(self, index, model_path, store, tp, pp, mode):
        os.environ["VLLM_RELOAD_MODE"] = mode
        config = VllmConfig(
            device_config=DeviceConfig("cpu"),
            weight_transfer_config=WeightTransferConfig(backend="ipc"),
        )
        config.model_config = _load_model_config(model_path)
        config.parallel_config = ParallelConfig()
        vars(config.parallel_config).update(
            tensor_parallel_size=tp, pipeline_parallel_size=pp, world_size=tp * pp
        )
        self._current = set_current_vllm_config(config)
        self._current.__enter__()
        with mock.patch.object(current_platform, "use_custom_op_collectives", lambda: False):
            distributed.init_distributed_environment(tp * pp, index, store, 0, "gloo")
            with mock.patch.object(
                distributed.parallel_state, "resolve_obj_by_qualname", lambda _: mock.Mock()
            ):
                distributed.initialize_model_parallel(tp, pp, backend="gloo")

        worker = self._worker = self._start_worker(index, config)
        with worker._maybe_get_memory_pool_context("weights"):
            pass
        with worker._maybe_get_memory_pool_context("kv_cache"):
            self._cache = torch.empty(1 << 20, device="cuda")
        with (
            saver.region("weights", device="cpu"),
            mock.patch.multiple(llama, Attention=Attention, SiluAndMul=torch.nn.Identity),
        ):
            self.model, self.draft = llama.LlamaForCausalLM(vllm_config=config), Draft()
        reload.record_metadata_for_reloading(self.model)
        if mode == "direct":
            direct.track_loaded_params(self.model)
        self.learn()
        utils.process_weights_after_loading(self.model, config.model_config, torch.device("cpu"))
        assert direct.reloads_directly(self.model) == (mode == "direct")

        device = torch.device("cuda", 0)
        worker.weight_transfer_engine = ipc_engine.IPCWeightTransferEngine(
            None, config, device, self.model
        )
        worker.model_runner = SimpleNamespace(
            model=self.model,
            get_model=lambda: self.model,
            get_draft_model=lambda: self.draft,
            on_target_weights_replaced=lambda: None,
            reload_weights=lambda *args: inplace.reload_weights(config, self.model, *args),
        )
        # The fake driver can copy a whole tensor, but not a slice of columns.
        rebuild = ipc_engine.rebuild_cuda_tensor
        ipc_engine.rebuild_cuda_tensor = lambda *args: rebuild(*args).cpu()
        utils.device_loading_context = lambda *args: contextlib.nullcontext()

    def _start_worker(self, index, config):
        worker = bare(
            Worker,
            rank=index,
            vllm_config=config,
            model_config=config.model_config,
            init_device=lambda: None,
            execute_model=lambda: None,
            _sleep_mode_backend=None,
            _weight_update_active=False,
            _weight_update_is_draft=False,
            _kv_cache_reclaimable=False,
            _incomplete_weight_updates=set(),
            _weight_update_kv_cache_loan=contextlib.ExitStack(),
        )
        current_platform._enum = PlatformEnum.CUDA
        wrapper = WorkerWrapperBase()
        wrapper.worker, wrapper.vllm_config = worker, config
        wrapper.init_device()
        assert type(CuMemAllocator.instance).__module__.startswith("tms_integrations")
        self._process = bare(WorkerProc, worker=wrapper, rank=index)
        return worker

    def rpc(self, request):
        outputs = []
        self._process.handle_output = outputs.append
        self._process._execute_worker_rpc(request)
        if isinstance(outputs[0], Exception):
            return WorkerProc.ResponseStatus.FAILURE, str(outputs[0])
        return WorkerProc.ResponseStatus.SUCCESS, outputs[0]

    def forward(self):
        self._worker.execute_model()


def _load_model_config(path):
    from vllm.model_executor.models import registry

    # vLLM would inspect the class in a new process, which takes as long as importing it.
    with mock.patch.object(registry, "_run_in_subprocess", lambda function: function()):
        config = ModelConfig(str(path), skip_tokenizer_init=True, dtype="float32")
    config.enable_sleep_mode = config.enable_cumem_allocator = True
    return config
