"""Data and probes that work alike on the CPU backend, the fake driver and a real GPU.

Data is made and compared on the CPU, since torch's kernels do nothing over the fake driver. The
probes ask the system or the driver, never the code under test.
"""

import ctypes
import gc
import os
import re
from pathlib import Path

import numpy as np
import torch

from tests import fake_cuda

MiB = 1 << 20
GiB = 1 << 30
CHUNK = 2 * MiB


def real_gpu(device="cuda"):
    return device != "cpu" and torch.cuda.is_available() and not fake_cuda.active()


def noise(nbytes, seed=0):
    """Bytes that nothing can compress."""
    words = np.random.default_rng(seed).bit_generator.random_raw(nbytes // 8 + 1)
    return torch.from_numpy(words.view(np.uint8)[:nbytes])


def weights(nbytes, seed=0):
    """The bytes of normally distributed bf16 values."""
    values = torch.randn(nbytes // 2, generator=torch.Generator().manual_seed(seed))
    return values.mul_(0.02).bfloat16().view(torch.uint8)


def zeros(nbytes, seed=0):
    return torch.zeros(nbytes, dtype=torch.uint8)


def region(saver, tag, device, keep="host"):
    return saver.region(tag, keep == "host", keep == "disk", device=device)


def allocate(saver, tag, device, nbytes, keep="host"):
    with region(saver, tag, device, keep):
        return torch.empty(nbytes, dtype=torch.uint8, device=device)


def place(saver, tag, device, data, keep="host"):
    """A managed copy of `data`."""
    with region(saver, tag, device, keep):
        tensor = torch.empty_like(data, device=device)
    return tensor.copy_(data)


def holds(tensor, data):
    """Is the tensor readable, and bit for bit equal to `data`?"""
    if tensor.numel() and not is_mapped(tensor):
        return False
    got, expected = (
        t.detach().cpu().contiguous().view(-1).view(torch.uint8) for t in (tensor, data)
    )
    return np.array_equal(got.numpy(), expected.numpy())


def is_mapped(tensor):
    return address_is_mapped(tensor.data_ptr(), tensor.device.type)


def address_is_mapped(address, device):
    if device == "cpu":
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, permissions = line.split()[:2]
            start, end = (int(edge, 16) for edge in span.split("-"))
            if start <= address < end:
                return permissions.startswith("rw")
        return False
    if fake_cuda.active():
        return bool(fake_cuda.driver().devices_with_access(address))
    torch.cuda.current_stream().query()  # gives this thread a context
    mapped, attribute_mapped = ctypes.c_uint64(), 13
    failed = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute(
        ctypes.byref(mapped), attribute_mapped, ctypes.c_uint64(address)
    )
    return not failed and bool(mapped.value)


def host_bytes():
    """This process's resident private memory. The fake's device memory is not part of it."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    status = Path("/proc/self/status").read_text()
    found = re.search(r"RssAnon:\s+(\d+)", status) or re.search(r"VmRSS:\s+(\d+)", status)
    return int(found[1]) * 1024


def used_bytes(device):
    """What the system says is in use. For a real GPU that includes other processes."""
    if device == "cpu":
        return host_bytes()
    free, total = torch.cuda.mem_get_info()
    return total - free


def open_files():
    """Where each of this process's descriptors leads."""
    targets = {}
    for number in os.listdir("/proc/self/fd"):
        try:
            targets[f"/proc/self/fd/{number}"] = os.readlink(f"/proc/self/fd/{number}")
        except FileNotFoundError:
            continue
    return targets


def backup_files(folder):
    """Paths that reach the unnamed files which this process holds open in `folder`."""
    found = {target: path for path, target in open_files().items() if f"{folder}/" in target}
    return [Path(path) for path in found.values()]


def kept_bytes(stats):
    return stats.host_bytes + stats.disk_bytes


def settle():
    """Lets go of whatever earlier code left for the collector or in torch's cache."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def free_bytes_after_reclaiming():
    """Free GPU memory, once nothing is left that an allocation which fails could take back."""
    from tms_integrations import _memory

    settle()
    _memory.trim(thorough=True)
    return torch.cuda.mem_get_info()[0]
