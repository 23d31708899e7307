"""Contents wait on the host, can be read there, and that memory goes back on resume."""

import sys

import torch
from torch_memory_saver import torch_memory_saver as saver

from tests.compat.probes import MIB, frees, host_bytes, same
from tests.compat.scripts import use_hook_mode
from tests.support import noise

hook_mode, backend = sys.argv[1:]
use_hook_mode(hook_mode)
# bf16 weights, a run of zeros and a small tensor: a backup may treat each in its own way.
weights = torch.randn(8192, 8192).bfloat16()
weights[1024:3072] = 0
small = noise(6912)
with saver.region(tag="weights", enable_cpu_backup=True, cpu_backup_backend=backend):
    on_gpu, small_on_gpu = weights.cuda(), small.cuda()
assert saver.retain_cpu_backup is False
assert saver.get_cpu_backup(on_gpu) is None

for _ in range(2):
    with frees(130):
        saver.pause("weights")
    view, again = (saver.get_cpu_backup(on_gpu, zero_copy=True) for _ in range(2))
    row = saver.get_cpu_backup(on_gpu[5000], zero_copy=True)
    assert view.device.type == "cpu" and torch.equal(view, weights)
    assert again.data_ptr() == view.data_ptr() and row.data_ptr() == view[5000].data_ptr()
    copy = saver.get_cpu_backup(small_on_gpu)
    del view, again, row

    paused = host_bytes()
    saver.resume("weights")
    assert paused - host_bytes() > 80 * MIB, "the backup was not freed"
    assert saver.get_cpu_backup(on_gpu) is None
    assert torch.equal(copy, small)
    assert same(on_gpu, weights) and same(small_on_gpu, small)
    weights.neg_()
    on_gpu.copy_(weights)
