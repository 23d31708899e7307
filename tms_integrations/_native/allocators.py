"""The ways in which torch's allocators reach the core."""

import contextlib
from collections.abc import Iterator

from tms_integrations._native.library import check, core


def cuda_callbacks(zone: int) -> tuple[int, int]:
    """The addresses of the functions that allocate and free a zone's segments."""
    return core().tmsi_torch_alloc_callback(zone), core().tmsi_torch_free_callback(zone)


def patch_cpu_allocator() -> None:
    check(core().tmsi_hook_cpu_allocator())


@contextlib.contextmanager
def cpu_routed(zone: int) -> Iterator[None]:
    """Send this thread's CPU tensors to a zone."""
    before = core().tmsi_route_cpu(zone)
    try:
        yield
    finally:
        core().tmsi_route_cpu(before)
