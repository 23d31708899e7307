"""With retention the backup stays, at one address, and follows the tensor's changes."""

import os

import torch
from torch_memory_saver import torch_memory_saver as saver

from tests.compat.probes import MIB, host_bytes, same
from tests.support import noise

if "TMS_RETAIN_CPU_BACKUP" not in os.environ:
    saver.retain_cpu_backup = True
assert saver.retain_cpu_backup is True
values = [noise(128 * MIB, seed) for seed in range(2)]
with saver.region(enable_cpu_backup=True):
    tensor = values[0].cuda()

assert saver.get_cpu_backup(tensor) is None
addresses = set()
for data in (values[0], values[0], values[1]):
    tensor.copy_(data)
    saver.pause()
    view = saver.get_cpu_backup(tensor, zero_copy=True)
    addresses.add(view.data_ptr())
    paused = host_bytes()
    saver.resume()
    assert paused - host_bytes() < 32 * MIB, "the backup was freed"
    assert torch.equal(view, data) and same(tensor, data)
    addresses.add(saver.get_cpu_backup(tensor, zero_copy=True).data_ptr())
assert len(addresses) == 1

del view
saver.retain_cpu_backup = False
saver.pause()
paused = host_bytes()
saver.resume()
assert paused - host_bytes() > 96 * MIB, "the backup was not freed"
assert same(tensor, values[1])
