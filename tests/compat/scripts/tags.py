"""Tags pause one by one, also when nested, and keep their addresses."""

import sys

import torch
from torch_memory_saver import torch_memory_saver as saver

from tests.compat.probes import MIB, frees, same
from tests.compat.scripts import use_hook_mode
from tests.support import noise

use_hook_mode(sys.argv[1])
data = noise(64 * MIB)
outside = data.cuda()
with saver.region(tag="a"):
    a = torch.empty(128 * MIB, dtype=torch.uint8, device="cuda")
    with saver.region(tag="b"):
        b = data.cuda()
with saver.region():
    default = torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
addresses = [tensor.data_ptr() for tensor in (a, b, default)]
assert saver.enabled

with frees(128):
    saver.pause("a")
assert same(b, data)
with frees(256):
    saver.pause(tag="default")
with frees(-128):
    saver.resume("a")
with frees(-256):
    saver.resume(tag="default")

for everything in (None, ""):
    with frees(448):
        saver.pause(everything)
    assert same(outside, data)
    with frees(-448):
        saver.resume(everything)

assert [tensor.data_ptr() for tensor in (a, b, default)] == addresses
for tensor in (a, b, default):
    assert same(tensor[-64 * MIB :].copy_(data), data)
