"""Tells GPUs apart across processes, which may each number them differently.

Checked on torch 2.11 and 2.14.
"""

import torch


def gpu_uuid(device: torch.device | int) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)
