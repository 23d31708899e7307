"""Takes a peft model apart into its base, and one plain LoRA adapter that an engine can serve."""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from tms_integrations._engines.client.protocol import Traits
from tms_integrations._engines.wording import some_of
from tms_integrations._torch import distributed, training
from tms_integrations.rlhf import _adapters

Pairs = list[tuple[str, torch.Tensor]]

_FILE_PREFIX = "base_model.model."  # as in peft's files


class AdaptedModel:
    """A look at a model as it is now. Every step takes two, so it avoids the slow `state_dict`."""

    def __init__(self, module: torch.nn.Module) -> None:
        layers, self._others, self._prefix = _adapters.layers_of(module)
        self.layers = {name.removeprefix(self._prefix): layer for name, layer in layers.items()}
        for one in (*self._others.values(), *layers.values()) if layers else ():
            if training.is_fsdp2(one):
                one.reshard()  # type: ignore[operator]  # The root stays gathered after a forward.

    @functools.cached_property
    def base(self) -> dict[str, torch.Tensor]:
        """All but the adapters, under the checkpoint's names."""
        modules = {f"{name}.".removeprefix(self._prefix): one for name, one in self._others.items()}
        for name, layer in self.layers.items():
            modules[f"{name}."] = distributed.unwrapped(layer.get_base_layer())
        return {
            f"{path}{name}".lstrip("."): tensor
            for path, module in modules.items()
            for name, tensor in distributed.own_state(module)
        }

    def obstacle_in(self, engines: Iterable[Traits]) -> str | None:
        """Why the base and `adapter` would not give the model's output in all these engines."""
        return self._own_obstacle() or next(filter(None, map(self._obstacle_in, engines)), None)

    def _own_obstacle(self) -> str | None:
        for name, layer in self.layers.items():
            if reason := _obstacle_of(layer):
                return f"{name} {reason}"
        if not self._active:
            return "the model has no active adapter"
        trained = [name for name, tensor in self.base.items() if tensor.requires_grad]
        return f"the model also trains {some_of(trained)}" if trained else None

    def _obstacle_in(self, traits: Traits) -> str | None:
        if traits.adapter_obstacle:
            return traits.adapter_obstacle
        if self._rank > traits.max_adapter_rank:
            return (
                f"the adapter has the rank {self._rank}, and the engine's --max-lora-rank is "
                f"{traits.max_adapter_rank}"
            )
        targets = {name.rpartition(".")[2] for name in self._active}
        if traits.adapter_targets is not None and (missing := targets - traits.adapter_targets):
            return f"the engine has no LoRA layers for {some_of(missing)}"
        return None

    def ties(self) -> dict[int, int]:
        """The id of the input embedding by that of the output's, where the config ties them.

        They can be two objects all the same, because accelerate's meta device unties them.
        """
        found = {}
        module: Any
        for module in self._others.values():
            tied = getattr(getattr(module, "config", None), "tie_word_embeddings", False)
            if tied and (head := getattr(module, "get_output_embeddings", lambda: None)()):
                found[id(head.weight)] = id(module.get_input_embeddings().weight)
        return found

    def active_tensors(self) -> Pairs:
        """What `adapter` needs, as the model holds it: perhaps sharded or paused."""
        return [
            (f"{name}.lora_{half}.{adapter}", tensor)
            for name, adapters in self._active.items()
            for adapter in adapters
            for half, tensor in zip("AB", _halves(self.layers[name], adapter), strict=True)
        ]

    def adapter(self, values: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors of an `Adapter`, in the base's dtype.

        `values` are the `active_tensors`, detached. A layer's active adapters travel side by side,
        as one adapter of their total rank.
        """
        for name, adapters in self._active.items():
            layer = self.layers[name]
            rows = [values[f"{name}.lora_A.{one}"] for one in adapters]
            columns = [
                values[f"{name}.lora_B.{one}"]
                * (0 if layer.disable_adapters else layer.scaling[one])
                for one in adapters
            ]
            dtype = layer.get_base_layer().weight.dtype
            key = "lora_embedding_{}" if layer.lora_embedding_A else "lora_{}.weight"
            for half, whole in zip("AB", self._joined(rows, columns), strict=True):
                yield f"{_FILE_PREFIX}{name}.{key.format(half)}", whole.to(dtype)

    def _joined(self, *halves: list[torch.Tensor]) -> Iterator[torch.Tensor]:
        """The rows of A and the columns of B, each filled up with zeros to the adapter's rank."""
        for dim, parts in enumerate(halves):
            shape = list(parts[0].shape)
            shape[dim] = self._rank - sum(part.shape[dim] for part in parts)
            if shape[dim]:
                parts.append(parts[0].new_zeros(shape))
            yield torch.cat(parts, dim) if len(parts) > 1 else parts[0]

    @functools.cached_property
    def _active(self) -> dict[str, list[str]]:
        """The active adapters of each layer that has any."""
        found = {
            name: [one for one in layer.active_adapters if one in layer.r]
            for name, layer in self.layers.items()
        }
        return {name: adapters for name, adapters in found.items() if adapters}

    @functools.cached_property
    def _rank(self) -> int:
        return max(
            sum(int(self.layers[name].r[one]) for one in adapters)
            for name, adapters in self._active.items()
        )


def _halves(layer: Any, adapter: str) -> tuple[torch.Tensor, torch.Tensor]:
    if layer.lora_embedding_A:
        return layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
    return layer.lora_A[adapter].weight, layer.lora_B[adapter].weight


def _obstacle_of(layer: Any) -> str | None:
    lora = sys.modules["peft"].tuners.lora
    if not isinstance(layer, lora.Linear | lora.Embedding):
        return f"is no plain LoRA layer, but a {type(layer).__module__}.{type(layer).__name__}"
    if layer.merged:
        return "has its adapter merged"
    for adapter in layer.active_adapters:
        if variant := layer.lora_variant.get(adapter):
            return f"has a {type(variant).__name__}, and engines serve only plain LoRA"
        if layer.lora_bias.get(adapter):
            return "has lora_bias, and engines serve only plain LoRA"
    return None
