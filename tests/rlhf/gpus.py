"""Ranks get GPUs of their own where the machine has several, and share one otherwise."""

import os

import torch


def only_one():
    return torch.cuda.device_count() == 1


def showing(index):
    """The variables with which a process sees only this GPU, or the last if there are fewer."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    index = min(index, torch.cuda.device_count() - 1)
    return {"CUDA_VISIBLE_DEVICES": visible[index] if any(visible) else str(index)}


def contexts(pids):
    """A (process, GPU) pair for each context that the driver lists for these processes."""
    import pynvml

    pynvml.nvmlInit()
    return {
        (user.pid, index)
        for index in range(pynvml.nvmlDeviceGetCount())
        for user in pynvml.nvmlDeviceGetComputeRunningProcesses(
            pynvml.nvmlDeviceGetHandleByIndex(index)
        )
        if user.pid in pids
    }
