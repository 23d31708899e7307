"""A real SGLang server on a machine without a GPU. It has to run over the fake driver.

Everything is SGLang's own, down to the model, which runs on torch's CPU kernels. Its parameters lie
on the fake GPU, whose memory the CPU can read, and its KV cache in a CPU region. So a process that
touches either while it is released is ended. Each tag also holds `TAG_BYTES` on the fake GPU.
"""

import contextlib
import importlib
import multiprocessing
import os
import runpy
import sys
import traceback
from unittest import mock

import torch

from tests.engines.servers import SGLangServer
from tests.idle.gpus import use_fake_gpus
from tests.rlhf.host_kernels import host_kernels, on_host
from tms_integrations import torch_memory_saver as saver
from tms_integrations._engines.plugin import questions
from tms_integrations._engines.plugin.weights import WeightState

TAG_BYTES = 8 << 20
_GPUS = "TEST_FAKE_GPUS_FOLDER"
_ARGS = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "max_total_tokens": 2048,
    **dict.fromkeys(["cuda_graph_max_bs_decode", "cuda_graph_bs_prefill"]),
}


class CpuServer(SGLangServer):
    """Its fake GPUs are those of `use_fake_gpus(folder)`."""

    def __init__(self, model, folder, args, env):
        ranks = max(args.get(name, 1) for name in ("tp_size", "pp_size", "dp_size"))
        variables = {
            _GPUS: str(folder),
            "TORCHDYNAMO_DISABLE": "1",
            "OMP_NUM_THREADS": "1",
            "SGLANG_CPU_OMP_THREADS_BIND": "|".join("0" * ranks),  # or each would want a NUMA node
        }
        if "enable_lora" in args:
            args = args | {"lora_backend": "torch_native"}
        super().__init__(model, folder, _ARGS | args, variables | env)

    def _launch(self, python):
        command, args, variables = super()._launch(python)
        return [python, "-m", __name__, *command[3:]], args, variables


def _only_the_plugin_sees_a_gpu():
    """So does torch's own CUDA code, once someone has called it."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        module = frame.f_globals["__name__"]
        if module.startswith("torch.cuda") and torch.cuda.is_initialized():
            return True
        if not module.startswith("torch"):
            return module.startswith("tms_integrations")
    return False


def _put_regions_on_the_cpu():
    region, on_gpu = saver.region, {}

    @contextlib.contextmanager
    def on_cpu(tag, **options):
        if tag not in on_gpu:
            with region(tag, **options):
                on_gpu[tag] = torch.empty(TAG_BYTES, dtype=torch.uint8, device="cuda")
        with region(tag, device="cpu", **options):
            yield

    saver.region = on_cpu


def _put_parameters_on_the_fake_gpu():
    """SGLang sees them as CPU tensors. Only the answers to a trainer show where they lie."""
    construct, answer, region, on_gpu = WeightState.__init__, questions.answer, saver.region, {}

    def after_loading(state, models, logger):
        for parameter in models.target().parameters():
            with region("weights", enable_cpu_backup=True):
                on_gpu[parameter] = torch.empty_like(parameter, device="cuda")
            parameter.data = on_host(on_gpu[parameter]).copy_(parameter.data)
        construct(state, models, logger)

    def answer_from_the_gpu(*args):
        try:
            for parameter, values in on_gpu.items():
                parameter.data = values
            with host_kernels():
                return answer(*args)
        finally:
            for parameter, values in on_gpu.items():
                parameter.data = on_host(values)

    WeightState.__init__, questions.answer = after_loading, answer_from_the_gpu


def main():
    torch.cuda.is_available = _only_the_plugin_sees_a_gpu
    sys.modules["vllm._custom_ops"] = mock.Mock()  # SGLang imports a kernel that it does not call.
    nccl = "sglang.srt.distributed.device_communicators.pynccl.PyNcclCommunicator"
    mock.patch(nccl, return_value=None).start()
    _put_parameters_on_the_fake_gpu()
    _put_regions_on_the_cpu()
    os.register_at_fork(after_in_child=lambda: use_fake_gpus(os.environ[_GPUS]))
    multiprocessing.set_start_method("fork")  # Otherwise each process would import SGLang again.
    multiprocessing.set_start_method = lambda *_, **__: None
    importlib.import_module("sglang.srt.managers.scheduler")  # as in a spawned scheduler
    runpy.run_module("sglang.launch_server", run_name="__main__")


if __name__ == "__main__":
    main()
