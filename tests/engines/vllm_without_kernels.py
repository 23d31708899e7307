"""`vllm serve` over the fake driver: python -m tests.engines.vllm_without_kernels serve MODEL ...

Real: the API server, the engine core's process and loop, the scheduler and its prefix cache, the
executors, the workers with their checks of free memory, the Llama with its loaders, and the LoRA
managers. The model runner is a stand-in. Each token is a checksum of what it reads back from the
weights, the adapter's slots and the KV cache on every rank, so a stale or missing byte changes the
tokens. It runs the oldest supported release too, if that is installed ahead on PYTHONPATH.
"""

import contextlib
import dataclasses
import os
import sys
import time
import zlib
from types import SimpleNamespace
from unittest import mock

import torch

# A process that has asked for the GPU cannot hand it to a fork, and forks save the imports.
_is_available, torch.cuda.is_available = torch.cuda.is_available, lambda: False
os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork", VLLM_USE_V2_MODEL_RUNNER="1")
sys.modules["vllm.vllm_flash_attn._vllm_fa2_C"] = mock.Mock()  # It fits only one release of torch.

import vllm.platforms  # noqa: E402

vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "tests.engines.vllm_platform.Platform"
vllm.platforms._current_platform = None  # An older release has chosen one during its import.

from vllm.distributed import get_world_group  # noqa: E402
from vllm.model_executor.model_loader import get_model_loader  # noqa: E402
from vllm.model_executor.models import llama, registry  # noqa: E402
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput  # noqa: E402
from vllm.v1.worker import gpu_worker  # noqa: E402
from vllm.v1.worker.gpu import attn_utils, model_runner  # noqa: E402
from vllm.v1.worker.gpu.kv_connector import NO_OP_KV_CONNECTOR  # noqa: E402
from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin  # noqa: E402
from vllm.v1.worker.worker_base import CompilationTimes  # noqa: E402

from tests import fake_cuda  # noqa: E402
from tests.idle.gpus import use_fake_gpus  # noqa: E402
from tests.rlhf.host_kernels import host_kernels  # noqa: E402
from tms_integrations._neighbours.folder import Listing  # noqa: E402

MIB = 1 << 20
SLOW_TOKEN = 99  # A request that begins with it takes 30 ms for each token.


def checksum(tensors, start=0):
    for tensor in tensors:
        start = zlib.crc32(tensor.detach().cpu().view(torch.uint8).numpy().tobytes(), start)
    return start


class Runner(LoRAModelRunnerMixin):
    is_pooling_model = False
    intermediate_tensors = extensible_kv_cache = None
    model_memory_usage = 0
    kv_connector = NO_OP_KV_CONNECTOR
    reload_weights = model_runner.GPUModelRunner.reload_weights

    def __init__(self, config, device):
        self.vllm_config, self.lora_config, self.device = config, config.lora_config, device
        self.model_config, self.load_config = config.model_config, config.load_config
        self._requests = {}
        self._state = torch.arange(8).to(device)  # in the tag "runtime"

    def load_model(self, **_):
        config = self.vllm_config
        with mock.patch.object(llama, "SiluAndMul", torch.nn.Identity):
            self.model = get_model_loader(config.load_config).load_model(
                config, config.model_config
            )
        if self.lora_config:
            self.model = self.load_lora_model(self.model, config, self.device)

    def get_model(self):
        return self.model

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        return attn_utils.get_kv_cache_layer_configs(self.vllm_config)

    def get_kv_cache_spec(self):
        return attn_utils.get_kv_cache_spec(self.vllm_config)

    def profile_run(self, **_):
        fake_cuda.driver().set_neighbour(0, self.device.index)

    def profile_cudagraph_memory(self):
        return 0

    def initialize_kv_cache(self, config, kv_cache_allocation_context=None):
        with kv_cache_allocation_context or contextlib.nullcontext():
            nbytes = self.vllm_config.cache_config.kv_cache_memory_bytes or 64 * MIB
            self._cache = torch.empty(nbytes // 8, dtype=torch.int64, device=self.device)
        self._block_size = self.vllm_config.cache_config.block_size

    def execute_model(self, scheduled, _=None):
        assert not fake_cuda.driver().counter("faults"), "CUDA was called without a context"
        for gone in scheduled.finished_req_ids:
            self._requests.pop(gone, None)
        for new in scheduled.scheduled_new_reqs:
            self._requests[new.req_id] = SimpleNamespace(
                tokens=list(new.prefill_token_ids),
                blocks=list(new.block_ids[0]),
                cached=new.num_computed_tokens,
                adapter=new.lora_request,
            )
        running = scheduled.scheduled_cached_reqs
        for name, blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            self._requests[name].blocks += blocks[0] if blocks else []
        names = list(scheduled.num_scheduled_tokens)
        tokens = [[self._next_token(self._requests[name])] for name in names]
        ids = torch.tensor(tokens, dtype=torch.int32).reshape(-1, 1).numpy()
        logprobs = LogprobsLists(ids, -ids.astype("float32"), ids[:, 0] * 0 + 1)
        fields = {"req_ids": names, "sampled_token_ids": tokens, "logprobs": logprobs}
        if any(field.name == "req_id_to_index" for field in dataclasses.fields(ModelRunnerOutput)):
            fields["req_id_to_index"] = {name: index for index, name in enumerate(names)}
        self._output = ModelRunnerOutput(**fields)
        return None if names else self._output

    def sample_tokens(self, _):
        return self._output

    def _next_token(self, request):
        size = self._block_size
        time.sleep(0.03 * (request.tokens[0] == SLOW_TOKEN))
        for at in range(request.cached, len(request.tokens)):
            place = request.blocks[at // size] * size + at % size
            self._cache[place : place + 1].copy_(torch.tensor([request.tokens[at]]))
        request.cached = len(request.tokens)
        blocks = [self._cache[block * size : (block + 1) * size].cpu() for block in request.blocks]
        read = [torch.cat(blocks)[: request.cached], self._state, *self.model.parameters()]
        if request.adapter:
            self.lora_manager.set_active_adapters({request.adapter}, None)
            read += self._slots(request.adapter.lora_int_id)
        total = torch.tensor(checksum(read))
        torch.distributed.all_reduce(total, group=get_world_group().cpu_group)
        request.tokens.append(int(total) % self.model_config.get_vocab_size())
        return request.tokens[-1]

    def _slots(self, adapter):
        manager = self.lora_manager._adapter_manager
        slot = manager.lora_index_to_id.index(adapter)
        layers = [layer for name, layer in manager.modules.items() if "self_attn" in name]
        return [
            one[slot] for layer in layers for one in layer.lora_a_stacked + layer.lora_b_stacked
        ]

    def _nothing(self, *args, **kwargs):
        return None

    get_draft_model = reset_mm_cache = reset_encoder_cache = shutdown = _nothing
    on_target_weights_replaced = _dummy_run = post_kv_cache_wake_up = _nothing
    decode_query_len = 1


class Worker(gpu_worker.Worker):
    def __init__(self, *args, **kwargs):
        torch.cuda.is_available = _is_available
        super().__init__(*args, **kwargs)
        if os.environ.get("TMS_IDLE_SLEEP"):  # This neighbour ends during the profiling.
            for device in range(2):
                fake_cuda.driver().set_neighbour(1024 * MIB, device)

    def _validate_triton(self):
        pass

    def execute_model(self, scheduled):
        """The stages of a pipeline add up their checksums, and pass no tensors on."""
        return self.model_runner.execute_model(scheduled)

    def compile_or_warm_up_model(self):
        host_kernels().__enter__()  # for as long as the worker lives
        return CompilationTimes(0, 0)


def join_neighbours(write=Listing.write):
    Listing.write = write  # and not the parent's stand-in
    use_fake_gpus(os.environ["FAKE_GPUS_FOLDER"])


def serve():
    from vllm.entrypoints.cli.main import main

    sys.modules["vllm.config.vllm"].HAS_TRITON = True  # Older releases check it for this runner.
    registry._run_in_subprocess = lambda function: function()
    gpu_worker.Worker, model_runner.GPUModelRunner = Worker, Runner
    os.register_at_fork(after_in_child=join_neighbours)
    main()


if __name__ == "__main__":
    serve()
