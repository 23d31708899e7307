"""Routes a thread's allocations into a tag, or out of all tags."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tms_integrations import _checks, _native, _pools, _preload
from tms_integrations._runtime import runtime
from tms_integrations.errors import MemorySaverError


class _Thread(threading.local):
    def __init__(self) -> None:
        self.cuda_regions: list[int] = []  # the devices of the open ones


_thread = _Thread()
_warm_devices: set[int] = set()
_workspace_lock = threading.Lock()


@contextlib.contextmanager
def region(tag: str, keep: str, device: int) -> Iterator[None]:
    zone = _native.zone(tag, keep)
    with runtime.ledger.opened(tag):
        if device == _native.CPU:
            _hook_cpu_allocator()
            with cpu_routed(zone):
                yield
            return
        make_ready(device)
        with _pools.region_pools.lease(tag, zone, device), raw_allocations_in(zone):
            _thread.cuda_regions.append(device)
            try:
                yield
            finally:
                _thread.cuda_regions.pop()


@contextlib.contextmanager
def disable() -> Iterator[None]:
    _native.require_owner()
    devices = {*_thread.cuda_regions}
    if torch.cuda.is_available() and torch.cuda.get_allocator_backend() == "native":
        devices.add(torch.cuda.current_device())
    with contextlib.ExitStack() as stack:
        stack.enter_context(cpu_routed(_native.NO_ZONE))
        stack.enter_context(_preload.routed(None))
        if devices:
            stack.callback(_pools.empty_cache)
        for device in devices:
            # A new pool, because cached blocks may lie in paused memory.
            pool = _pools.Pool(_native.NO_ZONE, device)
            stack.callback(pool.retire)
            stack.enter_context(pool.receiving())
        yield


def raw_allocations_in(zone: int) -> contextlib.AbstractContextManager[None]:
    if runtime.hook_mode == "torch":
        return contextlib.nullcontext()
    if runtime.hook_mode == "preload" and not _preload.loaded():
        runtime.warn_once(
            "hook",
            "hook_mode is 'preload', but the hook is not loaded, so regions hold torch's tensors "
            "and miss raw cudaMalloc calls. Start this process inside configure_subprocess()",
        )
    return _preload.routed(zone)


def make_ready(device: int, stream: torch.cuda.Stream | None = None) -> None:
    """Do now what must not happen later in a region, in a capture or in a pause."""
    _checks.hooks()
    if _checks.capturing():
        return
    if device not in _warm_devices:
        torch.cuda.init()
        _native.warm(device)
        _warm_devices.add(device)
    if _preload.whole_process() and "default" in runtime.paused:
        return  # so are any workspaces that were made before our first call
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.cuda.device(device))
        stack.enter_context(torch.cuda.stream(stream))
        if _thread.cuda_regions or _preload.managed():
            stack.enter_context(_workspace_lock)
            stack.enter_context(_preload.routed(None))
            stack.enter_context(_workspace_pool(device).receiving())
        _make_cublas_workspaces(device)


@functools.cache
def _workspace_pool(device: int) -> _pools.Pool:
    return _pools.Pool(_native.NO_ZONE, device)


def _make_cublas_workspaces(device: int) -> None:
    """torch makes them at a stream's first matmul, and every later matmul there uses them."""
    with (
        contextlib.suppress(RuntimeError),  # such as a full GPU, which the caller will meet too
        _disable_current_modes(),  # the caller's modes count or record the caller's operations
        torch._C.DisableTorchFunction(),
    ):
        # A kernel comes first: it gives this thread the context that cuBLAS wants to find.
        square = torch.zeros(16, 16, dtype=torch.bfloat16, device=device)
        torch.cuda.current_blas_handle()
        torch.addmm(square[0], square, square)  # a bias leads to cuBLASLt, which has its own


@contextlib.contextmanager
def cpu_routed(zone: int) -> Iterator[None]:
    before = _native.route_cpu(zone)
    try:
        yield
    finally:
        _native.route_cpu(before)


@functools.cache
def _hook_cpu_allocator() -> None:
    _native.hook_cpu_allocator()
    # Zone 0 belongs to the first tag. The probe leaves nothing there.
    with cpu_routed(0):
        probe = torch.UntypedStorage(1, device="cpu")
    address = probe.data_ptr()
    reached_us = _native.segment_at(address) is not None
    del probe
    if not reached_us or _native.segment_at(address) is not None:
        raise MemorySaverError(
            f"CPU regions do not work with torch {torch.__version__} as it is built here: its "
            "allocator does not go through c10::alloc_cpu and c10::free_cpu"
        )
