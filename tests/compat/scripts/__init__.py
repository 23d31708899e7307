"""Programs that know only torch_memory_saver's API. Each must pass on it and on the overlay."""

import atexit

import torch
from torch_memory_saver import torch_memory_saver as saver

# As every trainer does first. Upstream's hook needs the thread to have a context.
torch.cuda.set_device(0)


def use_hook_mode(mode):
    saver.hook_mode = mode
    if mode == "torch":
        # Upstream ends the process with code 1 when this mode frees outside a region, as at exit.
        atexit.register(lambda: saver._impl._binary_wrapper.cdll.tms_set_interesting_region(True))
