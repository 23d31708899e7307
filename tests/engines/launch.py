"""Arguments and variables that start each engine quickly, on loopback, beside other GPU users.

They choose torch and Triton code paths, so the engines' optional kernel packages are not needed.
"""

import subprocess
import sys
from contextlib import suppress
from importlib import metadata

from tms_integrations._engines.plugin.support import release_of


def _sglang_is_before(release):
    with suppress(metadata.PackageNotFoundError):
        return release_of(metadata.version("sglang")) < release
    return False


if _sglang_is_before((0, 5, 14)):
    # Its prefill graphs need torch.compile, which takes long, and they lie outside the tags.
    _SGLANG_GRAPHS = {"cuda_graph_max_bs": 2, "disable_piecewise_cuda_graph": True}
    _SGLANG_COMPILER = {"TORCHDYNAMO_DISABLE": "1"}
else:
    _SGLANG_GRAPHS = {"cuda_graph_max_bs_decode": 2, "cuda_graph_bs_prefill": [32]}
    _SGLANG_COMPILER = {}

SGLANG_ARGS = {
    "enable_memory_saver": True,
    "enable_weights_cpu_backup": True,
    "host": "127.0.0.1",
    "log_level": "info",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "random_seed": 0,
    "context_length": 1024,
    "max_running_requests": 8,
    "max_total_tokens": 32768,
    "mem_fraction_static": 0.99,  # Only a ceiling, since max_total_tokens sets the cache's size.
    "attention_backend": "triton",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    **_SGLANG_GRAPHS,
}

VLLM_ARGS = {
    "enable_memory_saver": True,
    "dtype": "bfloat16",
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 1024,
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 256 << 20,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL"},
    "worker_extension_cls": "tests.engines.vllm_probe.Probe",
}

_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}

_OTHER_ARCHITECTURES = """
import importlib.util, pathlib
models = pathlib.Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
print(",".join(path.stem for path in models.glob("*.py") if path.stem != "llama"))
"""


def merged(*arguments):
    """An engine object's arguments. Later ones win, and None leaves an argument out."""
    found = {name: value for each in arguments for name, value in (each or {}).items()}
    return {name: value for name, value in found.items() if value is not None}


def sglang_environment(folder, python=sys.executable):
    """`folder` is an empty one, for this engine alone."""
    others = subprocess.check_output([python, "-c", _OTHER_ARCHITECTURES], text=True).strip()
    return _LOOPBACK | {
        # SGLang would find its own address by opening a socket towards a public one.
        "SGLANG_HOST_IP": "127.0.0.1",
        "HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous",
        "SGLANG_DISABLED_MODEL_ARCHS": others,
        "SGLANG_FORCE_FUSED_OP_BACKEND": "torch",
        "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
        "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
        "SGLANG_IS_FLASHINFER_AVAILABLE": "0",
        "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
        "SGLANG_MEMORY_SAVER_CUDA_GRAPH": "1",
        **_SGLANG_COMPILER,
    }


def vllm_environment():
    return _LOOPBACK | {
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
