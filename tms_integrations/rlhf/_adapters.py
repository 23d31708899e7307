"""Gives a peft model's weights as they would be after `merge_and_unload`, and leaves it as it is.

Each adapted layer is copied in turn, and peft merges the copy. So every method that peft can merge
works, and the extra memory is that of one layer.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from tms_integrations._torch import distributed

_Pairs = Iterable[tuple[str, torch.Tensor]]
_Read = Callable[[str, torch.Tensor], torch.Tensor]  # gives a tensor's whole values


def merged(model: torch.nn.Module, state: _Pairs, read: _Read) -> _Pairs:
    """`state` is the model's own, which is returned as it is if the model has no adapter."""
    peft: Any = sys.modules.get("peft")
    if peft is None:
        return state
    modules = distributed.checkpoint_modules(model)
    prefix = ""
    if isinstance(modules[""], peft.PeftModel):
        if modules[""].active_peft_config.is_prompt_learning:
            raise ValueError("a prompt-learning adapter cannot be merged into the engine's weights")
        base = distributed.unwrapped(modules[""].get_base_model())
        prefix = next(f"{name}." for name, module in modules.items() if module is base)
    kinds = peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.other.AuxiliaryTrainingWrapper
    layers = {name: module for name, module in modules.items() if isinstance(module, kinds)}
    if not layers:
        return state
    return ((name.removeprefix(prefix), value) for name, value in _merged(state, layers, read))


def _merged(
    state: _Pairs, layers: dict[str, Any], read: _Read
) -> Iterator[tuple[str, torch.Tensor]]:
    done = set()
    for name, tensor in state:
        parts = name.split(".")
        owners = (".".join(parts[:count]) for count in range(1, len(parts)))
        owner = next((one for one in owners if one in layers), None)  # the outermost
        if owner is None:
            yield name, tensor
        elif owner not in done:
            done.add(owner)
            for key, value in _merged_copy(owner, layers[owner], read).state_dict().items():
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
