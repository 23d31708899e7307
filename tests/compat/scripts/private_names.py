"""The private names that slime, miles and AReaL reach for, in whole-process mode."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch_memory_saver import torch_memory_saver as saver

from tests.compat.probes import MIB, RawBuffer, frees
from tests.support import noise

assert saver._impl is None
saver.hook_mode = "preload"
assert saver._impl_ctor_kwargs == {"hook_mode": "preload"}
saver._ensure_initialized()
assert saver._impl is not None and not hasattr(saver, "_impl_ctor_kwargs")
library = saver._impl._binary_wrapper.cdll


def flags():
    return (
        library.tms_get_interesting_region(),
        library.tms_get_current_tag(),
        library.tms_get_enable_cpu_backup(),
        library.tms_get_cpu_backup_backend(),
    )


whole_process = (True, b"default", True, b"pinned")
assert flags() == whole_process
with saver.region(tag="größe", enable_cpu_backup=True, cpu_backup_backend="mmap"):
    assert flags() == (True, "größe".encode(), True, b"mmap")
    with saver.region(tag="inner"):
        assert flags() == (True, b"inner", False, b"mmap")
    assert flags() == (True, "größe".encode(), True, b"mmap")
with saver.disable():
    assert flags()[0] is False
assert flags() == whole_process

data = noise(64 * MIB)
library.tms_set_interesting_region(False)
assert flags() == (False, *whole_process[1:])
with ThreadPoolExecutor(1) as thread:
    assert thread.submit(flags).result() == whole_process
communication_buffer = RawBuffer(64 * MIB).write(data)
with saver.region(tag="inner"):
    assert flags()[0] is True
assert flags()[0] is False
library.tms_set_interesting_region(True)
managed = RawBuffer(128 * MIB)

with frees(128):
    saver.pause()
assert torch.equal(communication_buffer.read(), data)
saver.resume()
