"""A tensor made in disable() during a pause can be opened by another process."""

import hashlib

import torch
from torch_memory_saver import torch_memory_saver as saver

from benchmarks.reader import Reader
from tests.compat.probes import MIB, same
from tests.support import noise

reader = Reader()
data = noise(4 * MIB)
weights = data.cuda()
data.cuda()  # A cached block of the right size, which disable() must not hand out.
saver.pause()
with saver.disable():
    staged = saver.get_cpu_backup(weights).cuda()
    assert reader.digest(staged) == hashlib.sha256(data.numpy()).hexdigest()
    del staged
    torch.cuda.ipc_collect()
saver.resume()
assert same(weights, data)
reader.close()
