"""The margin refuses an allocation, which makes torch free its cache and try again."""

import sys

import pytest
import torch
from torch_memory_saver import torch_memory_saver as saver

from tests.compat.probes import MIB, same
from tests.support import noise


def allocate(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


allocate(512)  # Freed at once, so it waits in torch's cache.
free, total = torch.cuda.mem_get_info()
if sys.argv[1] == "retry":
    saver.memory_margin_bytes = free - 512 * MIB
    tensor = allocate(768)
    assert torch.cuda.memory_stats()["num_alloc_retries"] == 1
    assert torch.cuda.memory_reserved() == 768 * MIB
else:
    saver.memory_margin_bytes = total
    with pytest.raises(torch.OutOfMemoryError):
        allocate(768)
    assert torch.cuda.memory_reserved() == 0
    with saver.disable():
        assert same(noise(MIB).cuda(), noise(MIB))
    saver.memory_margin_bytes = 0
    tensor = allocate(768)
assert same(tensor[:MIB].copy_(noise(MIB)), noise(MIB))
