"""Shows which parts of a dropped parameter have been written since, by whatever code.

After a resume, a marker is written to probes: words that are spread evenly over the parameter. Any
marker that is left lies in a part that nothing has loaded.
"""

import functools
import itertools
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import torch

# As floats of 16 bits or more, these eight bytes are all but zero, so a request that meets them
# cannot crash a kernel as NaN could.
_MARKER = -(1 << 63) + 0x0137_0229_011B
# A parameter up to this size is probed in every word. A larger one is probed once in each row at
# least, which makes a pass over a whole model take a millisecond or two.
_DENSE_BYTES = 1 << 20
_SHORT_STEP = 256
_BATCH_PROBES = 1 << 21  # This bounds the temporary memory of a pass.


class _Probes(NamedTuple):
    """Positions in a storage, in 64-bit words."""

    first: int
    number: int
    step: int

    def view(self, storage: torch.UntypedStorage) -> torch.Tensor:
        empty = torch.empty(0, dtype=torch.int64, device=storage.device)
        return empty.set_(storage, self.first, (self.number,), (self.step,))


def _probes_of(tensor: torch.Tensor) -> _Probes | None:
    layout = tensor.stride(), tensor.shape, tensor.storage_offset(), tensor.element_size()
    return _probes_in(*layout)


@functools.lru_cache(maxsize=1024)
def _probes_in(
    strides: tuple[int, ...], shape: torch.Size, offset: int, item_bytes: int
) -> _Probes | None:
    dimensions = list(zip(strides, shape, strict=True))
    start, nbytes = offset * item_bytes, shape.numel() * item_bytes
    first, end = -(-start // 8), (start + nbytes) // 8
    if 1 + sum(stride * (size - 1) for stride, size in dimensions) != shape.numel() or end <= first:
        return None
    step = 1
    if nbytes > _DENSE_BYTES:
        row_words = min(each for each in dimensions if each[1] > 1)[1] * item_bytes // 8
        # A step just short of a row moves along the columns, and enough rows cover them all.
        has_enough_rows = end - first >= row_words**2
        step = (max(1, row_words if has_enough_rows else min(row_words, _SHORT_STEP)) - 1) | 1
    return _Probes(first, -(-(end - first) // step), step)


def can_mark(tensor: torch.Tensor) -> bool:
    """False if the tensor's memory has gaps, or is less than one word."""
    return _probes_of(tensor) is not None


class Markable:
    """One parameter's probes, and those of them that were zero before it was dropped.

    These get zeros in place of the marker, because loaders do not write a layer's padding.
    """

    def __init__(self, storage: torch.UntypedStorage, probes: _Probes) -> None:
        # If the engine replaces the parameter, this must not keep the old one alive.
        self._storage = weakref.ref(storage)
        self._probes = probes
        self.zeros: torch.Tensor | None = None

    def words(self) -> torch.Tensor | None:
        """None if the engine has freed the memory."""
        storage = self._storage()
        return self._probes.view(storage) if storage is not None and storage.nbytes() else None

    def mark(self) -> None:
        if (words := self.words()) is not None:
            words.fill_(_MARKER)
            if self.zeros is not None:
                words.masked_fill_(self.zeros.to(words.device), 0)


def markables(parameters: Mapping[str, torch.Tensor]) -> dict[str, Markable]:
    """Call while the parameters still have their values."""
    found, views = {}, {}
    for name, tensor in parameters.items():
        if probes := _probes_of(tensor):
            storage = tensor.untyped_storage()
            found[name], views[name] = Markable(storage, probes), probes.view(storage)
    for name in _containing(views, 0):
        found[name].zeros = (views[name] == 0).cpu()
    return found


def still_marked(marked: Mapping[str, Markable]) -> list[str]:
    """The names of those in which any marker is left."""
    views = {name: words for name, one in marked.items() if (words := one.words()) is not None}
    return _containing(views, _MARKER)


def zero_bytes(tensor: torch.Tensor) -> int:
    """An estimate from the probes, which also holds for a parameter that has been marked."""
    probes = _probes_of(tensor)
    if probes is None:
        return 0
    return 8 * probes.step * int((probes.view(tensor.untyped_storage()) == 0).sum())


def _containing(views: Mapping[str, torch.Tensor], word: int) -> list[str]:
    """The names of the views that hold `word`.

    Views are joined into batches, because a kernel for each would take longer than the search.
    """
    batches: list[list[str]] = []
    room, device = 0, None
    for name, words in views.items():
        if words.numel() > room or words.device != device:
            batches.append([])
            room, device = _BATCH_PROBES, words.device
        batches[-1].append(name)
        room -= words.numel()
    found: list[str] = []
    for names in batches:
        hits = torch.cat([views[name] for name in names]) == word
        if hits.any():
            each = [part.any() for part in hits.split([len(views[name]) for name in names])]
            found += itertools.compress(names, torch.stack(each).tolist())
    return found
