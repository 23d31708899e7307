"""One scheduler of SGLang: its real dispatch, handlers, loaders and process groups."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt import distributed, runtime_context
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.managers import io_struct as io
from sglang.srt.managers import scheduler
from sglang.srt.managers.scheduler_components.internal_state import SchedulerInternalStateController
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.models.llama import LlamaForCausalLM
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils import patch_torch
from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter

from tests.engines.ranks.llama import Draft, LlamaRank
from tms_integrations import torch_memory_saver as saver

# The plugin's hooks on these methods stay. There is no forward pass, and `Rank` dispatches.
scheduler.Scheduler.init_request_dispatcher = lambda self: None
scheduler.Scheduler.run_batch = lambda self: None
load_plugins()


def server_args(tp, pp, **others):
    return ServerArgs(
        model_path="dummy",
        device="cpu",
        tp_size=tp,
        pp_size=pp,
        enable_memory_saver=True,
        enable_weights_cpu_backup=True,
        disable_custom_all_reduce=True,
        **others,
    )


class Rank(LlamaRank):
    logger_name = "tms_integrations.sglang"

    def __init__(self, index, model_path, store, tp, pp, dp=1, dp_rank=None):
        args = server_args(tp, pp, dp_size=dp)
        ranks = runtime_context.SpawnRanks(world_rank=index, dp_rank=dp_rank, gpu_id=0)
        runtime_context.publish(args, role="scheduler", ranks=ranks)
        nccl = "sglang.srt.distributed.device_communicators.pynccl.PyNcclCommunicator"
        with mock.patch("torch.cuda.is_available", return_value=False), mock.patch(nccl):
            distributed.init_distributed_environment(tp * pp, index, store, 0, "gloo")
            distributed.initialize_model_parallel()
            initialize_dp_attention(server_args=args)
            self._config = ModelConfig(str(model_path), dtype="float32")

        adapter = TorchMemorySaverAdapter.create(enable=True)
        with adapter.region("weights", enable_cpu_backup=True):
            pass
        with adapter.region("kv_cache"):
            self._cache = torch.empty(1 << 20, device="cuda")
        with (
            saver.region("weights", enable_cpu_backup=True, device="cpu"),
            mock.patch("sglang.srt.models.llama.get_rope"),
        ):
            self.model, self.draft = LlamaForCausalLM(self._config.hf_config), Draft()
        self.learn()
        self._scheduler = self._make_scheduler(adapter)
        self._replies = []

    def _runner(self, model):
        runner = mock.MagicMock(model=model, device="cpu")
        runner.weight_updater = WeightUpdater(
            tp_rank=runtime_context.get_parallel().tp_rank,
            device="cpu",
            gpu_id=0,
            model_config=self._config,
            custom_weight_loaders={},
            get_model=lambda: model,
            get_model_runner=lambda: runner,
            update_model_fields=mock.Mock(),
            recapture_cuda_graph=None,
        )
        return runner

    def _make_scheduler(self, adapter):
        def deserialize(data):
            patch_torch.monkey_patch_torch_reductions()
            bucket = TpModelWorker.deserialize_own_rank(None, data)
            # The fake driver can copy a whole bucket, but not a slice of columns.
            return bucket | {"flattened_tensor": bucket["flattened_tensor"].cpu()}

        target, draft = self._runner(self.model), self._runner(self.draft)
        worker = SimpleNamespace(model_runner=target)
        self.busy = False
        updater = scheduler.SchedulerWeightUpdaterManager(
            tp_worker=SimpleNamespace(
                model_runner=target,
                weight_update_runners=lambda: [("target", target)],
                deserialize_own_rank=deserialize,
                init_weights_update_group=partial(TpModelWorker.init_weights_update_group, worker),
                destroy_weights_update_group=partial(
                    TpModelWorker.destroy_weights_update_group, worker
                ),
            ),
            draft_worker=SimpleNamespace(weight_update_runners=lambda: [("draft", draft)]),
            memory_saver_adapter=adapter,
            flush_cache=lambda **_: True,
            is_fully_idle=lambda **_: not self.busy,
            scheduler=mock.Mock(request_lists=dict),
        )
        made = object.__new__(scheduler.Scheduler)
        state = mock.MagicMock()
        state.get_internal_state = partial(
            SchedulerInternalStateController.get_internal_state, state
        )
        handlers = {
            io.ReleaseMemoryOccupationReqInput: updater.release_memory_occupation,
            io.ResumeMemoryOccupationReqInput: updater.resume_memory_occupation,
            io.BeginWeightUpdateReqInput: updater.begin_weight_update,
            io.UpdateWeightsFromTensorReqInput: updater.update_weights_from_tensor,
            io.EndWeightUpdateReqInput: updater.end_weight_update,
            io.UpdateWeightFromDiskReqInput: updater.update_weights_from_disk,
            io.GetInternalStateReq: made.get_internal_state,
            io.SetInternalStateReq: made.set_internal_state,
            io.UpdateWeightVersionReqInput: lambda _: io.UpdateWeightVersionReqOutput(),
            io.FlushCacheReqInput: lambda _: io.FlushCacheReqOutput(success=True),
        }
        sender = SimpleNamespace(send_output=lambda reply, _: self._replies.append(reply))
        vars(made).update(
            weight_updater=updater,
            internal_state=state,
            pp_group=runtime_context.get_parallel().pp_group,
            tp_group=runtime_context.get_parallel().tp_group,
            rust_server=None,
            enable_lora=False,
            ipc_channels=SimpleNamespace(send_to_tokenizer=sender),
            mbs=[],
            pause_state=SimpleNamespace(paused=False),
            is_fully_idle=updater.is_fully_idle,
            flush_wrapper=mock.Mock(**{"prepare_pp_probe.return_value": False}),
            checkpoint_manager=mock.Mock(**{"pp_step.return_value": None}),
            _flush_linker_ingress_batch=lambda: None,
            _request_dispatcher=lambda request: handlers[type(request)](request),
        )
        made.init_request_dispatcher()
        return made

    def ingest(self, wire):
        """The start of a loop iteration. Returns the request as it goes on to the next stage."""
        made, request = self._scheduler, io.msgpack_decode(wire)

        def ingest_requests(stop_at_pause=False):
            made._process_input_request(request)
            return [request]

        made.ingest_requests = ingest_requests
        ingest = made._pp_ingest_requests if made.pp_group.world_size > 1 else ingest_requests
        return io.msgpack_encode(*ingest())

    def end_iteration(self):
        """Returns this rank's reply. Only the first rank's would leave the scheduler."""
        if self._scheduler.pp_group.world_size > 1:
            self._scheduler._pp_finish_flush()
        return io.msgpack_encode(self._replies.pop())

    def set_busy(self, busy):
        self.busy = busy

    def forward(self):
        self._scheduler.run_batch()
