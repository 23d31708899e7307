"""Lets regions hold CPU tensors."""

import functools

import torch

from tms_integrations._native import allocators, registry
from tms_integrations.errors import MemorySaverError


@functools.cache
def patch_allocator() -> None:
    """Put the core under torch's CPU allocator, and check that a tensor really reaches it."""
    allocators.patch_cpu_allocator()
    # Zone 0 belongs to the first tag. The probe leaves nothing there.
    with allocators.cpu_routed(0):
        probe = torch.UntypedStorage(1, device="cpu")
    address = probe.data_ptr()
    reached_core = registry.segment_at(address) is not None
    del probe
    if not reached_core or registry.segment_at(address) is not None:
        raise MemorySaverError(
            f"CPU regions do not work with torch {torch.__version__} as it is built here: its "
            "allocator does not go through c10::alloc_cpu and c10::free_cpu"
        )
