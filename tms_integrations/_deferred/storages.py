"""Exchange the memory under live tensors."""

import mmap
from dataclasses import dataclass, field

import torch

from tms_integrations._deferred.places import Group, Place, places
from tms_integrations._deferred.tensors import gather, set_deferred_class
from tms_integrations._torch import modes
from tms_integrations._torch.holders import point_at
from tms_integrations._torch.tensors import forbid_access

_PACKED = (
    "cannot use a packed tensor: its contents are on disk. Call move() on the object that "
    "deferred() gave you first."
)


@dataclass
class Shared:
    """One storage with all the tensors on it: tied weights, views, `state_dict()` entries."""

    storage: torch.UntypedStorage
    place: Place
    tensors: list[torch.Tensor] = field(default_factory=list)

    def exchange(self, storage: torch.UntypedStorage) -> None:
        """Point each tensor at `storage`, keeping its identity, geometry and autograd flags.

        The old storage is not freed, so whatever else still refers to it stays valid.
        """
        with modes.no_torch_function():
            for tensor in self.tensors:
                point_at(tensor, storage)
                set_deferred_class(tensor)
            # A view's grad_fn remembers the device. Raising the version makes torch rebuild it.
            torch.autograd.graph.increment_version(self.tensors)
        if storage in places:  # a placeholder, whose zeros some calls would read without asking us
            forbid_access(storage, _PACKED)


def storages_of(group: Group) -> list[Shared]:
    shared: dict[torch.UntypedStorage, Shared] = {}
    tensors = gather(group)
    with modes.no_torch_function():
        for tensor in tensors:
            storage = tensor.untyped_storage()
            shared.setdefault(storage, Shared(storage, places[storage])).tensors.append(tensor)
    return list(shared.values())


def placeholders(sizes: list[int]) -> list[torch.UntypedStorage]:
    """Return storages of untouched pages, which take no RAM.

    On these a packed tensor keeps its true strides and offset, and its views stay its views.
    """
    page_sizes = [-(-size // mmap.PAGESIZE) * mmap.PAGESIZE for size in sizes]
    pages = mmap.mmap(-1, sum(page_sizes), flags=mmap.MAP_PRIVATE)
    storages, offset = [], 0
    with modes.no_torch_function():
        for size, page_size in zip(sizes, page_sizes, strict=True):
            window = torch.frombuffer(pages, dtype=torch.uint8, count=size, offset=offset)
            storages.append(window.untyped_storage())
            offset += page_size
    return storages
