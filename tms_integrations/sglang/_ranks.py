"""Lets a replica's ranks agree on the outcome of a request."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tms_integrations._engines.plugin.failures import Failure, attempt

T = TypeVar("T")


def own_rank() -> int:
    """This process's place among the tensor and pipeline ranks of its replica."""
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


class Ranks:
    """The ranks of one pipeline stage. Before SGLang 1.0, the stages never meet."""

    scheduler: Any  # set once it has started

    def are_several(self) -> bool:
        return bool(self.scheduler.tp_group.world_size > 1)

    def all_take_part(self) -> bool:
        """False where a rank's failure could not reach the other ranks, or the caller."""
        return not (
            self.scheduler.pp_group.world_size > 1
            or self._shards_are_apart()
            or getattr(self.scheduler, "rust_server", None)
        )

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`. Every rank has to call this."""
        shard = self.scheduler.attn_tp_group, self.scheduler.attn_cp_group
        values = [value]
        for group in shard if self._shards_are_apart() else [self.scheduler.tp_group]:
            if group.world_size > 1:
                parts: list[Any] = [None] * group.world_size
                torch.distributed.all_gather_object(parts, values, group=group.cpu_group)
                values = [each for part in parts for each in part]
        return values

    def barrier(self) -> None:
        """Join the collective that ends SGLang's handlers, after one of them has raised."""
        if self.are_several():
            torch.distributed.barrier(self.scheduler.tp_group.cpu_group)

    def close_session(self, failure: str) -> None:
        """The same for end_weight_update."""
        self.barrier()

    def first(self, value: T | None) -> T | None:
        """The first of every rank's `value` that is not None."""
        return next((each for each in self.gather(value) if each is not None), None)

    def first_failure(self, work: Callable[[], object]) -> Failure | None:
        """Run `work`. Returns None only if it succeeded on every rank."""
        result = attempt(work)
        return self.first(result if isinstance(result, Failure) else None)

    def _shards_are_apart(self) -> bool:
        """Whether each shard of attention data parallelism gets a request in a step of its own."""
        scheduler = self.scheduler
        shard = scheduler.attn_tp_group.world_size * scheduler.attn_cp_group.world_size
        return bool(
            scheduler.server_args.enable_dp_attention_local_control_broadcast
            and shard < scheduler.tp_group.world_size
        )
