"""The hooks that make older releases do what newer ones do."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tms_integrations import _memory
from tms_integrations._engines.plugin import patching


def count_mapped_memory(original: Callable[[Any], None], snapshot: Any) -> None:
    """torch still counts the whole of a segment that our core has shrunk.

    vLLM would take the difference off the memory outside torch, and make its KV cache that much
    too large.
    """
    original(snapshot)
    device = _memory.device_number(snapshot.device_)
    tagged = (one.size for one in _memory.segments() if one.device == device and not one.paused)
    snapshot.torch_memory = _memory.stats().untagged_bytes + sum(tagged)
    snapshot.non_torch_memory = snapshot.cuda_memory - snapshot.torch_memory


def start_from_zeros(original: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
    """A push may leave out what was zero before, such as padding, so that has to be zero again."""
    tensor = original(*args)
    tensor.data.zero_()
    return tensor


@functools.cache
def let_checkpoints_load_with_lora(model_class: Any) -> None:
    model_class.load_weights = patching.wrapper(model_class, "load_weights", _load_without_lora)


def _load_without_lora(
    original: Callable[..., Any], model: Any, weights: Iterable[tuple[str, torch.Tensor]]
) -> Any:
    """LoRA wraps layers, and a loader then knows their weights only by the wrappers' names."""
    from vllm.lora.layers import BaseLayerWithLoRA

    wrappers = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if isinstance(child, BaseLayerWithLoRA)
    ]
    # A trainer that loads weights by itself may have put the wrappers into its names.
    plain = ((name.replace(".base_layer.", "."), tensor) for name, tensor in weights)
    try:
        for parent, name, wrapper in wrappers:
            setattr(parent, name, wrapper.base_layer)
        return original(model, list(plain) if isinstance(weights, list) else plain)
    finally:
        for parent, name, wrapper in wrappers:
            setattr(parent, name, wrapper)
