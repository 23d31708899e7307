"""Routes a thread's allocations into a tag, or out of all tags."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from tms_integrations import settings
from tms_integrations._base.log import warn_once
from tms_integrations._memory import checks, claims, cpu, pools, reclaim, routes, tags, watch
from tms_integrations._memory.pools import Source
from tms_integrations._memory.publishing import publish
from tms_integrations._native import abi, allocators, preload, registry, transfers

# A region that grew by this much, and leaves as much dead, frees it when it ends. Engines measure
# the free memory at that moment.
_WORTH_TRIMMING = 64 * 2**20


class _ProcessChoices:
    """What the program has set through the saver's properties."""

    hook_mode: str | None = None
    margin_bytes = 0


process_choices = _ProcessChoices()


@contextlib.contextmanager
def region(tag: str, backup: str, device: int) -> Iterator[None]:
    """Inside, this thread's tensors on `device` (see `device_number`) belong to `tag`."""
    settings.warn_of_likely_mistakes()
    zone = registry.zone(tag, backup)
    with claims.opened(tag):
        if device == abi.CPU:
            cpu.patch_allocator()
            with allocators.cpu_routed(zone):
                yield
            return
        make_ready(device)
        source, size_before = Source(zone, device), tags.size_bytes(tag)
        try:
            with routes.routed(source), raw_allocations_in(zone), _backward_on_this_thread():
                yield
        finally:
            growth = tags.size_bytes(tag) - size_before
            if growth >= _WORTH_TRIMMING:
                with pools.lock:
                    dead = pools.dead_bytes(source)
                if dead >= _WORTH_TRIMMING:
                    reclaim.trim()
            if growth:
                publish(device)


def _backward_on_this_thread() -> contextlib.AbstractContextManager[None]:
    """By default a backward pass runs on autograd's own threads, which are in no region."""
    return torch.autograd.set_multithreading_enabled(False)


@contextlib.contextmanager
def disable() -> Iterator[None]:
    """Inside, this thread's allocations belong to no tag."""
    registry.require_owner()
    devices = routes.devices()
    if torch.cuda.is_available() and torch.cuda.get_allocator_backend() == "native":
        devices.add(torch.cuda.current_device())
    with contextlib.ExitStack() as stack:
        stack.enter_context(allocators.cpu_routed(abi.NO_ZONE))
        stack.enter_context(preload.routed(None))
        if devices:
            watch.install()
            stack.callback(reclaim.trim)
            stack.enter_context(_backward_on_this_thread())
        for device in devices:
            # Not torch's own cache, whose blocks may lie in paused memory.
            stack.enter_context(routes.routed(Source(abi.NO_ZONE, device)))
        yield


def raw_allocations_in(zone: int) -> contextlib.AbstractContextManager[None]:
    if process_choices.hook_mode == "torch":
        return contextlib.nullcontext()
    if process_choices.hook_mode == "preload" and not preload.loaded():
        warn_once(
            "hook_mode is 'preload', but the hook is not loaded, so regions hold torch's tensors "
            "and miss raw cudaMalloc calls. Start this process inside configure_subprocess()"
        )
    return preload.routed(zone)


def make_ready(device: int) -> None:
    """Do now what must not happen later in a capture or in a pause."""
    checks.require_no_upstream_hook()
    torch.cuda.init()
    watch.require_working(device)
    if not checks.capturing():
        _load_kernels(device)


_load_kernels = functools.cache(transfers.warm)
