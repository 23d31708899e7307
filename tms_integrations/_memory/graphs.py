"""Captures CUDA graphs into pausable memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tms_integrations._base import arguments
from tms_integrations._memory import checks, claims, graph_pools, regions, routes, watch
from tms_integrations._memory.publishing import publish
from tms_integrations._native import registry
from tms_integrations._torch import modes
from tms_integrations._torch.allocator import PoolId


def _handle(pool: Any) -> PoolId | None:
    handle = getattr(pool, "id", pool)  # a MemPool stands for its id
    if handle is None:
        return None
    if not (isinstance(handle, tuple | list) and [type(part) for part in handle] == [int, int]):
        raise TypeError(f"pool is a handle such as graph_pool() gives, not {pool!r}")
    return (handle[0], handle[1]) if any(handle) else None


def _start_cublas(device: int, stream: torch.cuda.Stream | None) -> None:
    """Make the stream's workspaces now. In a capture they would land in the graph's memory."""
    if checks.capturing():
        return
    with (
        torch.cuda.device(device),
        torch.cuda.stream(stream),
        routes.routed(routes.state_source(device)),
        contextlib.suppress(RuntimeError),  # such as a full GPU, which the caller will meet too
        modes.no_dispatch_modes(),  # the caller's modes count or record the caller's operations
        modes.no_torch_function(),
    ):
        # A kernel comes first, because it gives this thread the context that cuBLAS needs.
        square = torch.zeros(16, 16, dtype=torch.bfloat16, device=device)
        torch.cuda.current_blas_handle()
        torch.addmm(square[0], square, square)  # with a bias, cuBLASLt makes its workspace too


def graph_pool(tag: str) -> PoolId:
    """The handle of the tag's shared graph pool."""
    device = checks.device_number("cuda")
    registry.tag_id(tag)
    watch.forbid_nccl_registration()
    regions.make_ready(device)
    _start_cublas(device, None)
    return graph_pools.shared_handle(tag, device)


@contextlib.contextmanager
def capture(
    graph: Any, pool: Any, stream: torch.cuda.Stream | None, mode: str, tag: str, backup: bool
) -> Iterator[PoolId]:
    """`torch.cuda.graph`, with the graph's memory under `tag`. Yields the pool that holds it."""
    if not isinstance(graph, torch.cuda.CUDAGraph):
        raise TypeError(f"cuda_graph is a torch.cuda.CUDAGraph, not {type(graph).__name__}")
    mode = arguments.choice("capture_error_mode", mode, ("global", "thread_local", "relaxed"))
    handle = _handle(pool)
    zone = registry.zone(tag, "graph")
    checks.require_no_capture("begin a capture")
    checks.device_number("cuda")
    stream = torch.cuda.graph(graph, stream=stream).capture_stream
    assert stream is not None
    device = stream.device_index
    with claims.opened(tag, capture=True), graph_pools.lease(tag, device, handle) as pool_id:
        regions.make_ready(device)
        _start_cublas(device, stream)
        if backup:
            registry.keep_graphs(tag)
        capturing = torch.cuda.graph(graph, pool_id, stream, mode)  # type: ignore[arg-type]
        # torch does not restore the stream after a capture that fails.
        restore_stream = torch.cuda.stream(torch.cuda.current_stream())
        with restore_stream, regions.raw_allocations_in(zone), capturing:
            yield pool_id
    publish(device)
