"""Checks a graph before each replay."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any

from tms_integrations import _memory
from tms_integrations._guards.liveness import InputRecorder
from tms_integrations._torch.compiler import never_compiled_block


@functools.cache
def _checked_class(base: Any) -> Any:
    """A subclass, because a closure on the graph would be a cycle that delays freeing it."""
    unchecked = base.replay

    def replay(self: Any) -> Any:
        if self._tms_paused:
            _memory.require_active(self._tms_tag, "replay this graph")
        if self._tms_inputs is not None:
            self._tms_inputs.check()
        return unchecked(self)

    return type(base)(base.__name__, (base,), {"__slots__": (), "replay": replay})


@never_compiled_block
def checked(
    capture: contextlib.AbstractContextManager[tuple[int, int]],
    graph: Any,
    tag: str,
    check_inputs: bool,
) -> Iterator[None]:
    """Enter `capture`. Afterwards, `graph.replay()` raises where it would use missing memory."""
    if check_inputs:
        # Recording can trigger garbage collection, and freeing a graph during a capture
        # invalidates the capture.
        gc.collect()
    with capture as pool_id:
        inputs = InputRecorder(pool_id) if check_inputs else None
        with inputs or contextlib.nullcontext():
            yield
    if not hasattr(graph, "_tms_tag"):
        base: Any = type(graph)
        graph.__class__ = _checked_class(base)
    vars(graph).update(_tms_tag=tag, _tms_paused=_memory.paused_flag(tag), _tms_inputs=inputs)
