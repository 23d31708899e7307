"""Gives a peft model's weights as they would be after `merge_and_unload`, and leaves it as it is.

Each adapted layer is copied in turn, and peft merges the copy. So every method that peft can merge
works, and the extra memory is that of one layer.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from tms_integrations._torch import distributed

_Pairs = Iterable[tuple[str, torch.Tensor]]
_Read = Callable[[str, torch.Tensor], torch.Tensor]  # gives a tensor's whole values


class Layers(NamedTuple):
    """The outermost layers that peft has put into a model, and the modules outside them."""

    by_name: dict[str, Any]
    others: dict[str, torch.nn.Module]
    prefix: str  # what peft's wrapper adds to the checkpoint's names

    def owner_of(self, name: str) -> str | None:
        """The layer that holds the tensor of this name."""
        owners = itertools.accumulate(name.split(".")[:-1], "{}.{}".format)
        return next((one for one in owners if one in self.by_name), None)


def layers_of(model: torch.nn.Module) -> Layers:
    peft: Any = sys.modules.get("peft")
    if peft is None:
        return Layers({}, distributed.checkpoint_modules(model), "")
    kinds = peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.other.AuxiliaryTrainingWrapper
    modules = distributed.checkpoint_modules(model, leaves=kinds)
    prefix = ""
    if isinstance(modules[""], peft.PeftModel):
        if modules[""].active_peft_config.is_prompt_learning:
            raise ValueError("a prompt-learning adapter cannot be merged into the engine's weights")
        base = distributed.unwrapped(modules[""].get_base_model())
        prefix = next(f"{name}." for name, module in modules.items() if module is base)
    layers = {name: one for name, one in modules.items() if isinstance(one, kinds)}
    return Layers(layers, {name: modules[name] for name in modules if name not in layers}, prefix)


def merged(model: torch.nn.Module, state: _Pairs, read: _Read) -> _Pairs:
    """`state` is the model's own, which is returned as it is if the model has no adapter."""
    layers = layers_of(model)
    if not layers.by_name:
        return state
    return ((name.removeprefix(layers.prefix), one) for name, one in _merged(state, layers, read))


def _merged(state: _Pairs, layers: Layers, read: _Read) -> Iterator[tuple[str, torch.Tensor]]:
    done = set()
    for name, tensor in state:
        owner = layers.owner_of(name)
        if owner is None:
            yield name, tensor
        elif owner not in done:
            done.add(owner)
            for key, value in _merged_copy(owner, layers.by_name[owner], read).state_dict().items():
                yield f"{owner}.{key}", value


@torch.no_grad()
def _merged_copy(name: str, layer: Any, read: _Read) -> Any:
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, torch.nn.Parameter) and not tensor.is_floating_point():
            raise ValueError(f"{name!r} is quantized, so its adapter cannot be merged for a push")
        return read(name, tensor).to(tensor.device if tensor.is_cuda else "cpu", copy=True)

    layer = distributed.copy_of_module(layer, copy)
    active = not layer.disable_adapters
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(active, False, None)
    if active and not set(layer.active_adapters) <= set(layer.merged_adapters):
        layer.merge()
    return layer.get_base_layer()
