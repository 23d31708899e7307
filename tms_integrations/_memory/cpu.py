"""Lets regions hold CPU tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tms_integrations._base.log import warn_once
from tms_integrations._memory import tags
from tms_integrations._native import allocators, registry
from tms_integrations._torch import patches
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
    patches.around_cpu_sharing(_move_to_shared_memory)


def _move_to_shared_memory(original: Callable[..., Any], storage: torch.UntypedStorage) -> Any:
    """This is how torch sends a CPU tensor to another process. The CPU backend cannot share."""
    try:
        segment = registry.segment_at(storage.data_ptr())
    except MemorySaverError:  # in a forked child, which moves only its own copy
        segment = None
    if segment:
        tags.require_active(segment.tag, "send a tensor to another process")
        warn_once(
            f"a CPU tensor leaves its tag {segment.tag!r}, because torch moves it to shared memory"
        )
    return original(storage)
