"""Lets the ranks of SGLang 1.0 agree over pipeline stages too.

SGLang's pipeline stages run a request one after another, and only the first one answers. If the
pipeline is idle, the first stage flags the requests that need agreement. Every stage holds those
until the end of its loop iteration, where the stages run them together. In a busy pipeline, a stage
that waited for a later one would block it, so there the stages run the request apart.
"""

import collections
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import torch
from sglang.srt.distributed.communication_op import (
    control_request_all_gather_object,
    control_request_barrier,
)
from sglang.srt.managers import io_struct
from sglang.srt.runtime_context import get_parallel, is_control_broadcast_local

from tms_integrations.sglang._ranks import Ranks

T = TypeVar("T")

_RUN_TOGETHER = (
    io_struct.ReleaseMemoryOccupationReqInput,
    io_struct.ResumeMemoryOccupationReqInput,
    io_struct.BeginWeightUpdateReqInput,
    io_struct.UpdateWeightsFromTensorReqInput,
    io_struct.EndWeightUpdateReqInput,
    io_struct.UpdateWeightFromDiskReqInput,
    io_struct.UpdateWeightsFromIPCReqInput,
    io_struct.CheckWeightsReqInput,
    io_struct.GetInternalStateReq,
    io_struct.SetInternalStateReq,
)
_FLAG = "tms-integrations: run together"  # A request's id, which only the first stage needs.


class StagedRanks(Ranks):
    def __init__(self) -> None:
        self._stages: Any = None  # the pipeline's group, while the stages run a request together
        self._expected = 0  # how many such requests have arrived and have not been run
        self._held: collections.deque[Any] = collections.deque()
        # These two are the first stage's.
        self._undecided: list[tuple[Any, Callable[[], None]]] = []
        self._relayed_unflagged: dict[int, Any] = {}

    def are_several(self) -> bool:
        return bool(get_parallel().tp_size > 1 or self._stages)

    def all_take_part(self) -> bool:
        stages_apart = get_parallel().pp_size > 1 and not self._stages
        return not (stages_apart or is_control_broadcast_local())

    def gather(self, value: T) -> list[T]:
        values: list[T] = control_request_all_gather_object(value)
        if not self._stages:
            return values
        by_stage: list[Any] = [None] * self._stages.world_size
        torch.distributed.all_gather_object(by_stage, values, group=self._stages.cpu_group)
        return [each for stage in by_stage for each in stage]

    def barrier(self) -> None:
        control_request_barrier()

    def close_session(self, failure: str) -> None:
        control_request_all_gather_object(failure)

    def hold_request(self, original: Callable[..., None], scheduler: Any, request: Any) -> None:
        if not (isinstance(request, _RUN_TOGETHER) and get_parallel().pp_size > 1):
            original(scheduler, request)
        elif request.rid == _FLAG:
            self._held.append(request)
        elif scheduler.pp_group.is_first_rank and not self._relayed_unflagged.pop(
            id(request), None
        ):
            self._undecided.append((request, lambda: original(scheduler, request)))
        else:
            original(scheduler, request)

    def ingest(self, original: Callable[..., list[Any]], scheduler: Any) -> list[Any]:
        """Returns the requests that go on to the next stage.

        Every stage receives a request in the same iteration, but may dispatch it in a later one.
        """
        received = original(scheduler)
        if not scheduler.pp_group.is_first_rank:
            self._expected += sum(getattr(request, "rid", None) == _FLAG for request in received)
            return received
        undecided, self._undecided = self._undecided, []
        ours = [request for request, _ in undecided]
        others = [request for request in received if not any(request is one for one in ours)]
        # SGLang has put these off until a pause takes effect. They go on now, without a flag.
        self._relayed_unflagged.update((id(r), r) for r in others if isinstance(r, _RUN_TOGETHER))
        if ours and all(self.gather(scheduler._pp_flush_idle())):
            self._held.extend(ours)
            self._expected += len(ours)
            return others + [msgspec.structs.replace(request, rid=_FLAG) for request in ours]
        for _, run in undecided:
            run()
        return others + ours

    def run_held_requests(self, original: Callable[..., None], scheduler: Any) -> None:
        """The stages of an idle pipeline vote on a cache flush here, so a collective is safe."""
        original(scheduler)
        if not self._expected:
            return
        self._stages = scheduler.pp_group
        try:
            for _ in range(min(self.gather(len(self._held)))):
                self._expected -= 1
                request = self._held.popleft()
                if (reply := scheduler._request_dispatcher(request)) is not None:
                    scheduler.send_control_output(reply, request)
        finally:
            self._stages = None
