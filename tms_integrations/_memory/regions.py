"""Routes a thread's allocations into a tag, or out of all tags."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch

from tms_integrations._base.log import warn_once
from tms_integrations._memory import checks, claims, cpu, pools, tags
from tms_integrations._native import abi, allocators, preload, registry, transfers
from tms_integrations._torch import modes


class _ProcessChoices:
    """What the program has set through the saver's properties."""

    hook_mode: str | None = None
    margin_bytes = 0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.cuda_regions: list[int] = []  # the devices of the open ones


process_choices = _ProcessChoices()
_thread = _Thread()
_warm_devices: set[int] = set()
_workspace_lock = threading.Lock()


@contextlib.contextmanager
def region(tag: str, backup: str, device: int) -> Iterator[None]:
    """Inside, this thread's tensors on `device` (see `device_number`) belong to `tag`."""
    zone = registry.zone(tag, backup)
    with claims.opened(tag):
        if device == abi.CPU:
            cpu.patch_allocator()
            with allocators.cpu_routed(zone):
                yield
            return
        make_ready(device)
        with pools.region_pools.lease(tag, zone, device), raw_allocations_in(zone):
            _thread.cuda_regions.append(device)
            try:
                yield
            finally:
                _thread.cuda_regions.pop()


@contextlib.contextmanager
def disable() -> Iterator[None]:
    """Inside, this thread's allocations belong to no tag."""
    registry.require_owner()
    devices = {*_thread.cuda_regions}
    if torch.cuda.is_available() and torch.cuda.get_allocator_backend() == "native":
        devices.add(torch.cuda.current_device())
    with contextlib.ExitStack() as stack:
        stack.enter_context(allocators.cpu_routed(abi.NO_ZONE))
        stack.enter_context(preload.routed(None))
        if devices:
            stack.callback(pools.empty_cache)
        for device in devices:
            # A new pool, because cached blocks may lie in paused memory.
            pool = pools.Pool(abi.NO_ZONE, device)
            stack.callback(pool.retire)
            stack.enter_context(pool.receiving())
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


def make_ready(device: int, stream: torch.cuda.Stream | None = None) -> None:
    """Do now what must not happen later in a region, in a capture or in a pause."""
    checks.require_no_upstream_hook()
    if checks.capturing():
        return
    if device not in _warm_devices:
        torch.cuda.init()
        transfers.warm(device)
        _warm_devices.add(device)
    if preload.whole_process() and tags.is_paused("default"):
        return  # a workspace that was made before our first call is paused too
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.cuda.device(device))
        stack.enter_context(torch.cuda.stream(stream))
        if _thread.cuda_regions or preload.managed():
            stack.enter_context(_workspace_lock)
            stack.enter_context(preload.routed(None))
            stack.enter_context(_workspace_pool(device).receiving())
        _make_cublas_workspaces(device)


@functools.cache
def _workspace_pool(device: int) -> pools.Pool:
    return pools.Pool(abi.NO_ZONE, device)


def _make_cublas_workspaces(device: int) -> None:
    """torch makes them at a stream's first matmul, and every later matmul there uses them."""
    with (
        contextlib.suppress(RuntimeError),  # such as a full GPU, which the caller will meet too
        modes.no_dispatch_modes(),  # the caller's modes count or record the caller's operations
        modes.no_torch_function(),
    ):
        # A kernel comes first: it gives this thread the context that cuBLAS wants to find.
        square = torch.zeros(16, 16, dtype=torch.bfloat16, device=device)
        torch.cuda.current_blas_handle()
        torch.addmm(square[0], square, square)  # a bias leads to cuBLASLt, which has its own
