"""Follows what torch does with its memory, from the first use of the saver on a GPU."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from tms_integrations._base.log import logger, warn_once
from tms_integrations._base.objects import instances_of
from tms_integrations._memory import graph_pools, interrupts, pools, reclaim, routes
from tms_integrations._memory.publishing import publish
from tms_integrations._memory.sharing import sending
from tms_integrations._native import abi, preload, registry, shim
from tms_integrations._torch import allocator, patches
from tms_integrations._torch.compiler import never_compiled
from tms_integrations.errors import MemorySaverError

_Original = Callable[..., Any]
_STATE = "state"  # the key of the route that the shim's events open and close
_installed: list[bool] = []
# For a device and a caller's handle: our pools that were begun under it, and not yet released.
_begun_for: dict[tuple[int, ...], list[allocator.PoolId]] = {}


def install() -> None:
    """Put the shim and the hooks in place, unless they are. This starts no CUDA."""
    with pools.lock:
        if _installed:
            return
        if not shim.install(_on_event, all_threads=preload.whole_process()):
            raise _unsupported_torch()
        _installed.append(True)
        patches.around_empty_cache(_empty_cache)
        patches.around_pool_use(_begin_other_pool, _end_other_pool, _release_other_pool)
        patches.around_captures(_begin_capture, _end_capture, _register_generator)
        sending.install()
        if preload.whole_process() and torch.cuda.is_initialized():
            _drop_tagged_workspaces()


@functools.cache
def require_working(device: int) -> None:
    """`install`, and check that torch's allocations really pass through the shim."""
    install()
    before = shim.calls()
    torch.UntypedStorage(0, device=torch.device("cuda", device))
    if shim.calls() == before:
        raise _unsupported_torch()


def _unsupported_torch() -> MemorySaverError:
    return MemorySaverError(
        f"CUDA regions do not work with torch {torch.__version__} as it is built here: its "
        "allocator does not go through c10::Allocator::allocate"
    )


def _drop_tagged_workspaces() -> None:
    """cuBLAS workspaces from before `install` are in the tag "default"."""
    if not instances_of(torch.cuda.CUDAGraph):
        return allocator.clear_cublas_workspaces()
    warn_once(
        "CUDA graphs were captured before the memory saver was first used, so cuBLAS's workspaces "
        "stay in the tag 'default', and no matrix product may run while it is paused. To avoid "
        "this, import torch_memory_saver after torch and before the first product"
    )


@never_compiled
def _on_event(event: int, nbytes: int, subject: int | None) -> None:
    """The shim calls this in the middle of an allocation, where nothing can be raised."""
    try:
        if event == abi.SHIM_POOLS_OUTDATED:
            routes.enter()
        elif event == abi.SHIM_STATE_BEGINS and not routes.this_thread_captures():
            device = torch.cuda.current_device()
            routes.open_route(device, routes.state_source(device), _STATE)
        elif event == abi.SHIM_STATE_ENDS:
            routes.close(_STATE)
        elif event == abi.SHIM_OUT_OF_MEMORY and subject:
            reclaim.for_allocation(nbytes, functools.partial(shim.retry, subject))
        elif event == abi.SHIM_GIVING_UP and subject and (advice := reclaim.advice()):
            allocator.add_to_error(subject, f"tms-integrations: {advice}")
    except Exception as failure:
        logger.warning("could not attend to an allocation: %s", str(failure))
        shim.up_to_date(True)  # or the shim would ask again for ever
    except BaseException as interrupt:
        interrupts.raise_soon(interrupt)


def _empty_cache(original: _Original) -> None:
    reclaim.trim()
    original()
    publish()


def _begin_other_pool(original: _Original, device: int, pool: allocator.PoolId) -> None:
    real = _pool_meant(device, pool)
    original(device, real)
    if real != pool:
        _begun_for.setdefault((device, *pool), []).append(real)
    # Within a capture nothing is left or entered again, and torch itself may end this pool.
    if not routes.this_thread_captures():
        routes.open_route(device, None, (device, *pool))


def _end_other_pool(original: _Original, device: int, pool: allocator.PoolId) -> None:
    original(device, _pool_meant(device, pool))
    routes.close((device, *pool))


def _release_other_pool(original: _Original, device: int, pool: allocator.PoolId) -> None:
    begun = _begun_for.get((device, *pool))
    original(device, begun.pop() if begun else pool)


def _pool_meant(device: int, pool: allocator.PoolId) -> allocator.PoolId:
    """The engines' symmetric memory ends a capture's pool, and begins it again, by its handle."""
    if not routes.this_thread_captures():
        return pool
    return graph_pools.id_in_capture((pool[0], pool[1]), device)


def forbid_nccl_registration() -> None:
    """NCCL would map a captured collective's tensors into other ranks, which a resume misses."""
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")


def _begin_capture(
    original: _Original, graph: Any, pool: Any = None, *args: Any, **kw: Any
) -> None:
    if registry.tag_names():
        forbid_nccl_registration()
    device, handle = torch.cuda.current_device(), getattr(pool, "id", pool)
    if handle is None or handle == (0, 0):
        pool = handle = torch.cuda.graph_pool_handle()  # so that `_end_capture` knows its id
    if (current := graph_pools.current_id(handle)) != handle:
        pool = current
    vars(graph)["_tms_pool"] = current, device
    try:
        routes.begin_capture(graph, device)
        original(graph, pool, *args, **kw)
    except BaseException:
        routes.end_capture(graph)
        raise


def _end_capture(original: _Original, graph: Any) -> None:
    try:
        original(graph)
    except RuntimeError:
        # torch leaves a failed capture in its pool, and from then on frees no memory at all.
        if graph in routes.captures:
            allocator.leave_pool(*vars(graph)["_tms_pool"])
        raise
    finally:
        routes.end_capture(graph)


def _register_generator(original: _Original, graph: Any, generator: torch.Generator) -> None:
    source = routes.state_source(torch.cuda.current_device())
    with contextlib.nullcontext() if routes.this_thread_captures() else routes.routed(source):
        original(graph, generator)
