"""A second plugin, which only the tests install: it runs all ranks on one GPU, and injects faults.

`environment(folder)` gives the variables with which an engine finds it. Ranks on one GPU prove
protocols and results, and nothing about speed, peer access or custom all-reduce.
"""

import contextlib
import ctypes
import importlib
import os
import sys
import threading
import uuid
from pathlib import Path

_FOLDER = "TEST_RIGGING_FOLDER"
_ONE_GPU = "TEST_RIGGING_ONE_GPU"
ANY_NCCL = "TEST_RIGGING_ANY_NCCL"  # Set it for a vLLM that is to take weights by NCCL.
_RENDEZVOUS = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"
_ENTRY_POINTS = f"""\
[sglang.srt.plugins]
rigging = {__name__}:in_sglang

[vllm.general_plugins]
rigging = {__name__}:in_vllm
"""


def environment(folder, one_gpu=True):
    """With `one_gpu` off, the ranks get GPUs of their own, and only the faults are rigged."""
    site = Path(folder, "rigging")
    metadata = site / "rigging-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: rigging\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(_ENTRY_POINTS)
    paths = [str(site), str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    return {
        _FOLDER: str(site),
        _ONE_GPU: "1" if one_gpu else "",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "NCCL_IB_DISABLE": "1",
        # The ranks see different amounts of free memory, and share no memory for collectives.
        "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
        "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
        "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    }


def own_nccl_host():
    """Call this in a process that shares a GPU with its NCCL peers, before its first NCCL call.

    NCCL lets ranks share a GPU if it takes them for different hosts. It then uses sockets.
    """
    os.environ.update(NCCL_HOSTID=uuid.uuid4().hex, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


@contextlib.contextmanager
def last_rank_refuses(what):
    """`what` is "backups" or "resumes"."""
    flag = Path(os.environ[_FOLDER], what)
    flag.touch()
    try:
        yield
    finally:
        flag.unlink()


def in_sglang():
    _in_any_engine()
    rendezvous = os.environ.get(_RENDEZVOUS)

    @contextlib.contextmanager
    def placed(gpu):
        """SGLang starts each scheduler inside this, and each replica from a thread of its own."""
        if rendezvous:
            os.environ[_RENDEZVOUS] = f"{rendezvous}-{threading.get_ident()}"
        yield 0 if os.environ[_ONE_GPU] else gpu

    # Other modules may have imported the function by now, or may do so later. Before SGLang
    # 0.5.22, the process that starts data-parallel replicas loads no plugins, so it is not rigged.
    importlib.import_module("sglang.srt.utils")
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("sglang.srt.utils.device")
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.") and "maybe_reindex_device_id" in vars(module):
            module.maybe_reindex_device_id = placed


def in_vllm():
    from vllm.engine.arg_utils import EngineArgs

    _in_any_engine()
    resolve = EngineArgs._resolve_device_ids

    def device_ids(args):
        ranks = args.tensor_parallel_size * args.pipeline_parallel_size * args.data_parallel_size
        return [0] * ranks if ranks > 1 and os.environ[_ONE_GPU] else resolve(args)

    EngineArgs._resolve_device_ids = device_ids
    if ANY_NCCL in os.environ:
        # vLLM gives up on an NCCL that lacks any function, also one that a push never calls.
        # The NCCL of torch 2.11 cannot suspend a communicator.
        from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary

        library, wanted = ctypes.CDLL("libnccl.so.2"), NCCLLibrary.exported_functions
        NCCLLibrary.exported_functions = [one for one in wanted if hasattr(library, one.name)]


def _in_any_engine():
    from tms_integrations import _memory, errors, settings

    if os.environ[_ONE_GPU]:
        own_nccl_host()
    choose_backup, resume = settings.BACKUP.get, _memory.resume

    def refusing_backup():
        if not _refuses("backups"):
            os.environ.pop("TMS_DISK_BACKUP_DIR", None)
            return choose_backup()
        os.environ["TMS_DISK_BACKUP_DIR"] = f"{__file__}/folder"
        return "disk"

    def refusing_resume(*args, **kwargs):
        if _refuses("resumes"):
            raise errors.OutOfMemoryError("the test has no room for this rank")
        return resume(*args, **kwargs)

    settings.BACKUP.get, _memory.resume = refusing_backup, refusing_resume


def _refuses(what):
    import torch.distributed as dist

    is_last = dist.is_initialized() and dist.get_rank() == dist.get_world_size() - 1
    return is_last and Path(os.environ[_FOLDER], what).exists()
