"""Random, seeded sequences on a GPU of limited size: whatever fits has to succeed.

It runs as a program, `python -m tests.faults.small_gpu SEED...`, because live memory is compacted
only in a process with one thread.
"""

import contextlib
import dataclasses
import random
import sys

import torch

from tests import neighbour
from tests.support import MiB, holds, is_mapped, noise, region, settle
from tms_integrations import torch_memory_saver as saver

ROOM = 400 * MiB
STEPS = 250
SIZES = [1024, MiB, 3 * MiB, 12 * MiB, 22 * MiB, 30 * MiB, 50 * MiB, 90 * MiB, 170 * MiB, 280 * MiB]
# Room beside a tensor in torch's own cache is torch's to manage, so these all have one size.
UNTAGGED_SIZE = 40 * MiB
# torch and the driver round each tensor up, and a new segment by more.
ROUNDING, RESERVE = 4 * MiB, 24 * MiB + neighbour.WITHHELD
EDGE = 512


@dataclasses.dataclass(eq=False)
class Item:
    tensor: torch.Tensor
    tag: str | None
    edge: torch.Tensor  # what its first and its last bytes hold


class Machine:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.tags = [f"{seed}-{name}" for name in "abc"]
        self.items, self.paused, self.regions = [], set(), []
        self.allocations = 0

    def fits(self, sizes):
        live = [item.tensor.nbytes for item in self.items if item.tag not in self.paused]
        return sum(size + ROUNDING for size in live + sizes) + RESERVE <= ROOM

    def do_enter(self):
        tag = self.random.choice(self.tags)
        if tag not in self.paused and len(self.regions) < 3:
            stack = contextlib.ExitStack()
            stack.enter_context(region(saver, tag, "cuda"))
            self.regions.append((tag, stack))

    def do_leave(self):
        if self.regions:
            self.regions.pop()[1].close()

    def do_allocate(self):
        tag = self.regions[-1][0] if self.regions else None
        sizes = [size for size in (SIZES if tag else [UNTAGGED_SIZE]) if self.fits([size])]
        if sizes:
            size = self.random.choice([sizes[-1], self.random.choice(sizes)])
            item = Item(torch.empty(size, dtype=torch.uint8, device="cuda"), tag, None)
            self.allocations += 1
            item.edge = noise(EDGE, self.allocations)
            item.tensor[:EDGE].copy_(item.edge), item.tensor[-EDGE:].copy_(item.edge)
            self.items.append(item)

    def do_free(self):
        if self.items:
            largest = max(self.items, key=lambda item: item.tensor.nbytes)
            self.items.remove(self.random.choice([largest, self.random.choice(self.items)]))

    def do_pause(self):
        tag = self.random.choice(self.tags)
        if all(tag != open_tag for open_tag, _ in self.regions):
            with contextlib.nullcontext() if tag in self.paused else region(saver, tag, "cuda"):
                pass  # so that the tag exists
            saver.pause(tag)
            self.paused.add(tag)

    def do_resume(self):
        for tag in sorted(self.paused):
            if self.fits([item.tensor.nbytes for item in self.items if item.tag == tag]):
                saver.resume(tag)
                self.paused.remove(tag)

    def check(self):
        for item in self.items:
            if item.tag in self.paused:
                assert not is_mapped(item.tensor)
            else:
                assert holds(item.tensor[:EDGE], item.edge) and holds(
                    item.tensor[-EDGE:], item.edge
                )

    def run(self):
        steps = [self.do_enter, self.do_leave, self.do_pause, self.do_resume, self.do_enter]
        steps += [self.do_allocate] * 6 + [self.do_free] * 4
        for _ in range(STEPS):
            self.random.choice(steps)()
            self.check()
        while self.regions:
            self.do_leave()
        self.items.clear()
        settle()
        assert all(one.device_bytes == 0 for one in saver.stats().values())


if __name__ == "__main__":
    with saver.region("warm-up"):
        pass
    other = neighbour.start()
    other.fill(leave=ROOM)
    for seed in sys.argv[1:]:
        print("seed", seed, flush=True)
        Machine(int(seed)).run()
    other.leave()
    print("retries", torch.cuda.memory_stats()["num_ooms"])
