"""A zero-copy view is the backup itself: what is written to it comes back on resume."""

import sys

import torch
from torch_memory_saver import torch_memory_saver as saver

from tests.compat.probes import MIB, same
from tests.support import noise

saver.retain_cpu_backup = sys.argv[1] == "retain"
original = noise(64 * MIB)
original[8 * MIB : 24 * MIB] = 0
with saver.region(enable_cpu_backup=True):
    tensor = original.cuda()

edited = noise(64 * MIB, seed=1)
saver.pause()
saver.get_cpu_backup(tensor, zero_copy=True).copy_(edited)
saver.resume()
assert same(tensor, edited)

# Back to the values of the last pause, which the edited backup no longer holds.
tensor.copy_(original)
saver.pause()
assert torch.equal(saver.get_cpu_backup(tensor), original)
saver.resume()
assert same(tensor, original)
