"""Captures CUDA graphs into pausable memory, and checks them before each replay."""

import contextlib
import functools
import gc
import os
from collections.abc import Iterator
from typing import Any

import torch

from tms_integrations import _checks, _native, _regions
from tms_integrations._guards.liveness import InputRecorder
from tms_integrations._pools import PoolId, graph_pools
from tms_integrations._runtime import runtime

_paused = runtime.paused


@functools.cache
def _checked(base: Any) -> Any:
    """A graph gets this subclass. A closure would tie its memory to the cycle collector."""
    unchecked = base.replay

    def replay(self: Any) -> Any:
        if self._tms_tag in _paused:
            runtime.ledger.refuse_paused(self._tms_tag, "replay this graph")
        if self._tms_inputs is not None:
            self._tms_inputs.check()
        return unchecked(self)

    return type(base)(base.__name__, (base,), {"__slots__": (), "replay": replay})


def _forbid_nccl_registration() -> None:
    """NCCL would hold on to a graph's physical memory, and use it after we have replaced it."""
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")


def _handle(pool: Any) -> PoolId | None:
    handle = getattr(pool, "id", pool)  # a MemPool stands for its id
    if handle is None:
        return None
    if not (isinstance(handle, tuple | list) and [type(part) for part in handle] == [int, int]):
        raise TypeError(f"pool is a handle such as graph_pool() gives, not {pool!r}")
    return (handle[0], handle[1]) if any(handle) else None


def graph_pool(tag: str) -> PoolId:
    device = _checks.device("cuda")
    runtime.declare(tag)
    _forbid_nccl_registration()
    _regions.make_ready(device)
    return graph_pools.lasting(tag, device)


@contextlib.contextmanager
def capture(
    graph: Any,
    pool: Any,
    stream: torch.cuda.Stream | None,
    capture_error_mode: str,
    tag: str,
    keep_contents: bool,
    check_input_liveness: bool,
) -> Iterator[None]:
    if not isinstance(graph, torch.cuda.CUDAGraph):
        raise TypeError(f"cuda_graph is a torch.cuda.CUDAGraph, not {type(graph).__name__}")
    mode = _checks.choice(
        "capture_error_mode", capture_error_mode, ("global", "thread_local", "relaxed")
    )
    handle = _handle(pool)
    zone = _native.zone(tag, "graph")
    _checks.not_capturing("begin a capture")
    _checks.device("cuda")
    _forbid_nccl_registration()
    stream = torch.cuda.graph(graph, stream=stream).capture_stream
    assert stream is not None
    device = stream.device_index
    with (
        runtime.ledger.opened(tag, capture=True),
        graph_pools.lease(tag, device, handle) as pool_id,
    ):
        _regions.make_ready(device, stream)
        if keep_contents:
            _native.keep_graphs(tag)
        inputs = None
        if check_input_liveness:
            # Recording sets the collector off, and a graph that dies in mid-capture spoils it.
            gc.collect()
            inputs = InputRecorder(pool_id)
        capturing = torch.cuda.graph(graph, pool_id, stream, mode)  # type: ignore[arg-type]
        with _regions.raw_allocations_in(zone), capturing, inputs or contextlib.nullcontext():
            yield
    if not hasattr(graph, "_tms_tag"):
        base: Any = type(graph)
        graph.__class__ = _checked(base)
    vars(graph).update(_tms_tag=tag, _tms_inputs=inputs)
