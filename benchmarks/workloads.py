"""The tensors that are paused, and a bit-exact check of what comes back."""

import itertools
import math
import random
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from benchmarks import measure
from benchmarks.contenders import Keep, Saver

# Llama 3 8B, in elements.
_HIDDEN, _INNER, _KV, _VOCABULARY, _LAYERS = 4096, 14336, 1024, 128256, 32
_LAYER = [_HIDDEN * width for width in (_HIDDEN, _KV, _KV, _HIDDEN, _INNER, _INNER, _INNER, 1, 1)]
WEIGHTS_8B = [_VOCABULARY * _HIDDEN, *_LAYER * _LAYERS, _HIDDEN, _VOCABULARY * _HIDDEN]


class WrongContentsError(Exception):
    """A contender gave back other bits or addresses than it was given."""


def layers_of(nbytes: float) -> list[int]:
    """The 8B model's layer, repeated and cut off so that it fills ``nbytes`` in bf16."""
    sizes, left = [], int(nbytes) // 8 * 4
    for size in itertools.cycle(_LAYER):
        if left <= 0:
            break
        sizes.append(min(size, left))
        left -= size
    return sizes


def shrunk(sizes: Iterable[int], factor: int) -> list[int]:
    return [max(4, size // factor // 4 * 4) for size in sizes]


def warm_up(device: str) -> None:
    """Load the kernels that fill and check, which would otherwise count as a backup's memory."""
    plain = Saver(SimpleNamespace(region=lambda **_: nullcontext()), version="")
    plain.device = device
    for random_bits in (False, True):
        for batch in (1, 2):
            Workload(plain, "", "none", [2**20] * 2, random_bits=random_bits, batch=batch).check()


class Workload:
    """bf16 tensors in a region, whose values can be drawn again from their seeds.

    Tensors are filled and checked ``batch`` at a time, which keeps 40,000 of them quick.
    """

    def __init__(
        self,
        saver: Saver,
        tag: str,
        keep: Keep,
        sizes: Sequence[int],
        *,
        random_bits: bool = False,
        batch: int = 1,
    ) -> None:
        self.saver, self.tag = saver, tag
        # Taken before the first region, so that whatever a saver sets up there is counted.
        self.resident_before = measure.resident_bytes()
        with saver.region(tag, keep):
            self.tensors = [
                torch.empty(size, dtype=torch.bfloat16, device=saver.device) for size in sizes
            ]
        self.nbytes = 2 * sum(sizes)
        self._addresses = [tensor.data_ptr() for tensor in self.tensors]
        self._batches = [self.tensors[at : at + batch] for at in range(0, len(sizes), batch)]
        self._random_bits = random_bits
        self._generator = torch.Generator(saver.device)
        self._next_seed = itertools.count(1)
        self._seeds = [0] * len(self._batches)
        self.change_all()

    def change_all(self) -> None:
        self._change(range(len(self._batches)))

    def change_some(self, share: float, chooser: random.Random) -> int:
        """Rewrite at least ``share`` of the tensors and of the bytes. Returns the bytes."""
        count = len(self._batches)
        chosen: list[int] = []
        nbytes = 0
        for index in chooser.sample(range(count), count):
            if len(chosen) >= math.ceil(share * count) and nbytes >= share * self.nbytes:
                break
            chosen.append(index)
            nbytes += sum(tensor.nbytes for tensor in self._batches[index])
        self._change(chosen)
        return nbytes

    def check(self) -> None:
        if [tensor.data_ptr() for tensor in self.tensors] != self._addresses:
            raise WrongContentsError(f"a tensor of {self.tag!r} has moved")
        for index, batch in enumerate(self._batches):
            found = batch[0] if len(batch) == 1 else torch.cat(batch)
            if not torch.equal(found.view(torch.int64), self._values(index).view(torch.int64)):
                raise WrongContentsError(f"batch {index} of {self.tag!r} came back changed")

    def _change(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._seeds[index] = next(self._next_seed)
            batch = [tensor.view(torch.int16) for tensor in self._batches[index]]
            values = self._values(index).view(torch.int16)
            torch.split_with_sizes_copy(values, [len(tensor) for tensor in batch], out=batch)

    def _values(self, index: int) -> torch.Tensor:
        size = sum(tensor.numel() for tensor in self._batches[index])
        values = torch.empty(size, dtype=torch.bfloat16, device=self.saver.device)
        self._generator.manual_seed(self._seeds[index])
        if self._random_bits:
            values.view(torch.int64).random_(-(2**63), None, generator=self._generator)
        else:
            values.normal_(0, 0.02, generator=self._generator)
        return values
