"""A worker's target and draft models, and what vLLM's two ways of reloading do to them.

A direct reload writes in place. A layerwise reload builds each layer anew from zeros, and copies
it over the old one when the layer is whole or the update ends.
"""

import functools
from typing import Any

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO

from tms_integrations._engines.plugin import markers, parameters
from tms_integrations._engines.plugin.memory import WEIGHTS
from tms_integrations._engines.plugin.placement import PLAIN_METHODS
from tms_integrations._engines.plugin.weights import Parameters, named_parameters
from tms_integrations.vllm._releases import Features


class WorkerModels:
    def __init__(self, worker: Any, features: Features) -> None:
        self._worker = worker
        self._features = features

    def target(self) -> Any:
        return self._worker.get_model()

    def all_parameters(self) -> Parameters:
        draft = self._worker.get_draft_model() if self._features.exposes_draft_model else None
        return named_parameters(self.target(), [] if draft is None else [draft])

    def replaceable(self) -> Parameters:
        return parameters.in_tag(WEIGHTS, parameters.replaceable(self.target(), AttentionLayerBase))

    def partly_loaded(self) -> Parameters | None:
        model = self.target()
        if self._reloads_directly():
            return None
        found: dict[str, torch.Tensor] = {}
        for prefix, layer in model.named_modules():
            info = LAYERWISE_INFO.get(layer)
            if info and info.kernel_tensors and _lacks_weights(layer, info, self._features):
                live = info.kernel_tensors[0]
                found.update((f"{prefix}.{name}".lstrip("."), live[name]) for name in live)
        return found

    def allow_partial_update(self) -> None:
        """Excuse from a direct reload the parameters that are safe to leave as they are.

        vLLM demands every parameter, because it processes them all again afterwards. The markers
        show whether one of these was dropped and is still missing.
        """
        if not (self._features.demands_whole_direct_reload and self._reloads_directly()):
            return
        from vllm.model_executor.model_loader.reload.direct import mark_loaded

        model = self.target()
        for name in self._unprocessed:
            mark_loaded(model, name)

    @functools.cached_property
    def _unprocessed(self) -> list[str]:
        model = self.target()
        processed = tuple(
            f"{name}." if name else "" for name, one in model.named_modules() if _processes(one)
        )
        return [
            name
            for name, parameter in model.named_parameters()
            if not (name.startswith(processed) or getattr(parameter, "fill_on_reload", False))
        ]

    def _reloads_directly(self) -> bool:
        return hasattr(self.target(), "_ckpt_param_names")


def _processes(module: torch.nn.Module) -> bool:
    """Whether vLLM may transform the parameters under `module` after a load."""
    method = type(getattr(module, "quant_method", None)).__name__
    return method not in PLAIN_METHODS or hasattr(module, "process_weights_after_loading")


def _lacks_weights(layer: torch.nn.Module, info: Any, features: Features) -> bool:
    """Whether a layer in a layerwise reload has got some of its weights, and more than padding is
    missing."""
    if not info.load_numel or isinstance(layer, AttentionLayerBase):
        return False
    live = info.kernel_tensors[0]
    missing = info.load_numel_total - info.load_numel
    if "bias" in live and all(name != "bias" for name, _ in info.loaded_weights):
        if not features.keeps_bias_in_reload:
            return True
        missing -= live["bias"].numel()
    # Padding shows as zeros in the old weights. Only whole words are counted, hence the margin.
    zeros = sum(markers.zero_bytes(tensor) // tensor.element_size() for tensor in live.values())
    return bool(missing > 2 * zeros)
