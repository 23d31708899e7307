"""Every thread's and every library's memory is in the tag "default", and regions nest inside."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch_memory_saver import torch_memory_saver as saver

from tests.compat.probes import MIB, RawBuffer, frees, same
from tests.support import noise

data = noise(64 * MIB)
before_first_use = data.cuda()
with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=[0]) as thread:
    from_thread = thread.submit(data.cuda).result()
raw = RawBuffer(64 * MIB).write(data)
freed_while_paused = RawBuffer(64 * MIB)
with saver.region(tag="gradients", enable_cpu_backup=False):
    gradients = torch.empty(128 * MIB, dtype=torch.uint8, device="cuda")
    raw_in_region = RawBuffer(64 * MIB)
after_region = data.cuda()

with frees(192):
    saver.pause("gradients")
with frees(320):
    saver.pause("default")
assert torch.equal(saver.get_cpu_backup(from_thread), data)

# NCCL does this when a process group is made or destroyed during the pause.
temporary = RawBuffer(64 * MIB).write(data)
assert torch.equal(temporary.read(), data)
with frees(64):
    temporary.free()
freed_while_paused.free()
with frees(0), saver.disable():
    assert same(data.cuda(), data)
with saver.disable():
    never_paused = RawBuffer(64 * MIB).write(data)

with frees(-448):
    saver.resume()
with frees(448):
    saver.pause()
assert torch.equal(never_paused.read(), data)
saver.resume()
assert all(same(tensor, data) for tensor in (before_first_use, from_thread, after_region))
assert torch.equal(raw.read(), data)
with frees(128):
    raw.free()
    never_paused.free()
