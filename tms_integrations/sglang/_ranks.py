"""Lets a replica's ranks agree on the outcome of a request, over tensor and pipeline parallelism.

SGLang's pipeline stages run a request one after another, and only the first one answers. So the
requests that need agreement are held until the end of a loop iteration. By then every stage has
received them, and the stages can run them together.
"""

import collections
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers import io_struct
from sglang.srt.runtime_context import get_parallel, is_control_broadcast_local

from tms_integrations._engines.plugin.failures import Failure, attempt

T = TypeVar("T")

_RUN_TOGETHER = (
    io_struct.ReleaseMemoryOccupationReqInput,
    io_struct.ResumeMemoryOccupationReqInput,
    io_struct.BeginWeightUpdateReqInput,
    io_struct.UpdateWeightsFromTensorReqInput,
    io_struct.EndWeightUpdateReqInput,
    io_struct.UpdateWeightFromDiskReqInput,
    io_struct.GetInternalStateReq,
    io_struct.SetInternalStateReq,
)


class Ranks:
    def __init__(self) -> None:
        self._stages: Any = None  # the pipeline's group, while the stages run a request together
        self._expected = 0  # how many such requests have arrived and have not been run
        self._held: collections.deque[Any] = collections.deque()

    def are_several(self) -> bool:
        return bool(get_parallel().tp_size > 1 or self._stages)

    def all_take_part(self) -> bool:
        """False where ranks that compute together run this request at different times."""
        stages_apart = get_parallel().pp_size > 1 and not self._stages
        return not (stages_apart or is_control_broadcast_local())

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`. Every rank has to call this."""
        values: list[T] = control_request_all_gather_object(value)
        if not self._stages:
            return values
        by_stage: list[Any] = [None] * self._stages.world_size
        torch.distributed.all_gather_object(by_stage, values, group=self._stages.cpu_group)
        return [each for stage in by_stage for each in stage]

    def first(self, value: T | None) -> T | None:
        """The first of every rank's `value` that is not None."""
        return next((each for each in self.gather(value) if each is not None), None)

    def first_failure(self, work: Callable[[], object]) -> Failure | None:
        """Run `work`. Returns None only if it succeeded on every rank."""
        result = attempt(work)
        return self.first(result if isinstance(result, Failure) else None)

    def count_requests(self, original: Callable[..., list[Any]], scheduler: Any) -> list[Any]:
        """Every stage receives a request in the same iteration, but may dispatch it later."""
        received = original(scheduler)
        self._expected += sum(isinstance(request, _RUN_TOGETHER) for request in received)
        return received

    def hold_request(self, original: Callable[..., None], scheduler: Any, request: Any) -> None:
        if isinstance(request, _RUN_TOGETHER) and get_parallel().pp_size > 1:
            self._held.append(request)
        else:
            original(scheduler, request)

    def run_held_requests(self, original: Callable[..., None], scheduler: Any) -> None:
        """SGLang's stages vote on a cache flush at this point, so a collective is safe here."""
        original(scheduler)
        if not self._expected:
            return
        self._stages = scheduler.pp_group
        try:
            for _ in range(min(self.gather(len(self._held)))):
                self._expected -= 1
                request = self._held.popleft()
                scheduler.send_control_output(scheduler._request_dispatcher(request), request)
        finally:
            self._stages = None
