"""Tells the gradients that a training loop still needs from those that it is done with."""

import weakref
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch

from tms_integrations._torch.holders import version_of
from tms_integrations._torch.tensors import storages_in


class _Gradient(NamedTuple):
    storages: "list[weakref.ref[torch.UntypedStorage]]"
    version: list[int]

    @classmethod
    def of(cls, gradient: torch.Tensor) -> "_Gradient":
        return cls([*map(weakref.ref, storages_in(gradient))], version_of(gradient))


class UsedGradients:
    """The gradients that one optimizer's last step used.

    Many loops call `zero_grad()` only before the next backward pass. Backing those gradients up
    would be wasted, but a loop may also go on adding to them. So they count as finished only if the
    loop threw away those of the step before.
    """

    def __init__(self) -> None:
        self._used: dict[int, _Gradient] = {}  # by the id of the parameter
        self._loop_clears = False

    def record_step(self, optimizer: torch.optim.Optimizer) -> None:
        earlier = [storage for one in self._used.values() for storage in one.storages]
        self._loop_clears = bool(earlier) and all(storage() is None for storage in earlier)
        self._used = {
            id(one): _Gradient.of(one.grad)
            for one in _parameters(optimizer)
            if one.grad is not None
        }

    def is_finished(self, parameter: torch.Tensor, gradient: torch.Tensor) -> bool:
        return self._loop_clears and self._used.get(id(parameter)) == _Gradient.of(gradient)


def drop_finished(optimizers: Collection[tuple[torch.optim.Optimizer, UsedGradients]]) -> None:
    """Set to None each gradient that all of its parameter's optimizers have finished with."""
    finished: dict[torch.Tensor, bool] = {}
    for optimizer, used in optimizers:
        for one in _parameters(optimizer):
            if one.grad is not None:
                finished[one] = finished.get(one, True) and used.is_finished(one, one.grad)
    for parameter in filter(finished.get, finished):
        parameter.grad = None


def _parameters(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (one for group in optimizer.param_groups for one in group["params"])
