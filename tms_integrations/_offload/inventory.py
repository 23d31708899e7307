"""Finds the tensors that modules and optimizers hold at this moment."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from tms_integrations._torch import training
from tms_integrations._torch.tensors import own_attributes, storages_in, tensors_in

Thing = torch.nn.Module | torch.optim.Optimizer | torch.Tensor


class Entry(NamedTuple):
    name: str
    tensor: torch.Tensor
    storages: list[torch.UntypedStorage]


class Inventory:
    """Each tensor once, under the first name that it was found by."""

    def __init__(self, things: Iterable[Thing]) -> None:
        self.model: list[Entry] = []  # all that is not an optimizer's state
        self.optimizer: list[Entry] = []
        self.entry_points: list[torch.nn.Module] = []  # whose forward has to be refused at once
        self._buckets: list[torch.Tensor] = []
        self._names: dict[int, str] = {}
        things = list(things)
        for thing in things:
            if isinstance(thing, torch.nn.Module):
                self._add_module(thing)
        for index, thing in enumerate(things):
            if isinstance(thing, torch.Tensor):
                self._add(f"tensor {index}", thing, self.model)
            elif isinstance(thing, torch.optim.Optimizer):
                self._add_optimizer(thing)
        in_use = {storage for entry in self.model for storage in entry.storages}
        # With gradient_as_bucket_view, a bucket holds the gradients themselves.
        self.scratch = [one for one in self._buckets if one.untyped_storage() not in in_use]
        for bucket in self.scratch:
            self._add("a bucket of DDP", bucket, self.model)

    def _add(self, name: str, value: object, entries: list[Entry]) -> None:
        if not isinstance(value, torch.Tensor) or id(value) in self._names:
            return
        self._names[id(value)] = name
        entries.append(Entry(name, value, list(storages_in(value))))
        if value.is_leaf:
            self._add(f"{name}.grad", value.grad, entries)

    def _add_module(self, root: torch.nn.Module) -> None:
        self.entry_points.append(root)
        modules = list(root.named_modules(prefix=type(root).__name__))
        sharded = [(path, module) for path, module in modules if training.is_fsdp2(module)]
        for _, module in sharded:
            module.reshard()  # type: ignore[operator]  # the root stays gathered after a forward
            self.entry_points.append(module)
        for path, module in modules:
            for name, value in own_attributes(module):
                self._add(f"{path}.{name}", value, self.model)
            self._buckets += training.ddp_buckets(module)
        for path, module in sharded:
            for name, hidden in training.fsdp2_tensors(module):
                self._add(f"{path}: {name}", hidden, self.model)

    def _add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        kind = type(optimizer).__name__
        parameters = [one for group in optimizer.param_groups for one in group["params"]]
        for index, parameter in enumerate(parameters):
            self._add(f"parameter {index} of {kind}", parameter, self.model)
        for owner, state in optimizer.state.items():
            label = self._names.get(id(owner), kind)
            for key, value in state.items() if isinstance(state, dict) else [("state", state)]:
                for tensor in tensors_in(value):
                    self._add(f"{key} of {label}", tensor, self.optimizer)

    def on_gpu(self) -> bool:
        """Whether any tensor is on a GPU. If so, those on the CPU are left where they are."""
        entries = (*self.model, *self.optimizer)
        return any(storage.device.type == "cuda" for one in entries for storage in one.storages)
