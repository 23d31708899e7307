"""Chooses the parameters that a push is sure to replace."""

import re
from collections.abc import Mapping

import torch

from tms_integrations import _memory
from tms_integrations._engines.plugin.markers import can_mark


def address_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def in_tag(tag: str, parameters: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {
        name: tensor
        for name, tensor in parameters.items()
        if (segment := _memory.segment_at(address_of(tensor))) and segment.tag == tag
    }


def is_quantized(module: torch.nn.Module) -> bool:
    method = getattr(module, "quant_method", None)
    return method is not None and not type(method).__name__.startswith("Unquantized")


def replaceable(model: torch.nn.Module, attention: type) -> dict[str, torch.Tensor]:
    """The unquantized parameters of the language model. Only these are safe to drop for a push.

    Trainers leave out what they do not train, such as a vision tower or a KV cache's scales. A
    quantized layer's loader may rearrange its memory, so that a missing part would not show.
    `attention` is the engine's class for the layers that have a KV cache.
    """
    modules = dict(model.named_modules())
    # The language model of "language_model.model.layers.0.attn" is "language_model.model.".
    decoders = tuple(
        re.sub(r"\w+\.\d+(\..*)?$", "", name, count=1)
        for name, module in modules.items()
        if isinstance(module, attention)
    )
    quantized = tuple(f"{name}." for name, module in modules.items() if is_quantized(module))
    chosen, kept = {}, set()
    for name, parameter in model.named_parameters():
        in_language_model = name.startswith(decoders or "") or "lm_head" in name.split(".")
        if in_language_model and not name.startswith(quantized) and can_mark(parameter):
            chosen[name] = parameter
        else:
            kept.add(address_of(parameter))
    return {name: tensor for name, tensor in chosen.items() if address_of(tensor) not in kept}
