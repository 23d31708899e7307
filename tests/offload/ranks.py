"""Runs a function in two real ranks: over gloo on the CPU, or over NCCL with both on GPU 0."""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing


def _rank(rank, function, device, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket")  # NCCL wants a GPU for each
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE="2")
    torch.set_num_threads(1)
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
    function(device, folder)
    dist.barrier()
    dist.destroy_process_group()


def run(function, device):
    """Calls `function(device, folder)` in each rank."""
    with tempfile.TemporaryDirectory() as folder:
        method = "spawn" if device == "cuda" else "fork"  # which saves two imports of torch
        torch.multiprocessing.start_processes(
            _rank, (function, device, folder), nprocs=2, start_method=method
        )
