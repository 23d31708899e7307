"""Takes a peft model apart into its base, and one plain LoRA adapter that an engine can serve."""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from tms_integrations._engines.client.protocol import Traits
from tms_integrations._engines.wording import some_of
from tms_integrations._torch import distributed
from tms_integrations.rlhf import _adapters

Pairs = list[tuple[str, torch.Tensor]]

_BASE = ".base_layer."
_FILE_PREFIX = "base_model.model."  # as in peft's files


class CannotShareError(Exception):
    """Its text is the reason."""


class _Layer(NamedTuple):
    """A layer's active adapters. They travel side by side, as one adapter of their total rank."""

    adapters: list[str]
    key: str  # the name of one of its tensors, given "A" or "B" and the adapter
    key_in_file: str  # likewise, without the adapter


class AdaptedModel:
    """A look at a model as it is now. Only `adapter` reads values."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self.layers = _adapters.layers_of(module)

    @functools.cached_property
    def _state(self) -> dict[str, torch.Tensor]:
        return dict(distributed.checkpoint_tensors(self._module))

    @functools.cached_property
    def base(self) -> dict[str, torch.Tensor]:
        """All but the adapters, under the checkpoint's names."""
        return {
            name.removeprefix(self.layers.prefix).replace(_BASE, "."): tensor
            for name, tensor in self._state.items()
            if _BASE in name or self.layers.owner_of(name) is None
        }

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why the base and `adapter` would not give the model's output, or None if they would."""
        if not self.layers.by_name:
            return "the weights have no LoRA adapter. Pass the model that peft has wrapped"
        for name, layer in self.layers.by_name.items():
            if reason := _obstacle_of(layer):
                return f"{name.removeprefix(self.layers.prefix)} {reason}"
        if not self._active:
            return "the model has no active adapter"
        adapters = {id(one) for one in self.adapter_parameters()}
        parameters = distributed.unwrapped(self._module).named_parameters()
        trained = [
            name for name, one in parameters if one.requires_grad and id(one) not in adapters
        ]
        return f"the model also trains {some_of(trained)}" if trained else None

    def obstacle_in(self, engines: Iterable[Traits]) -> str | None:
        """Why one of the engines cannot serve the model through `adapter`, or None if all can."""
        return self.obstacle or next(filter(None, map(self._obstacle_in, engines)), None)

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

    def adapter_parameters(self) -> Iterator[torch.nn.Parameter]:
        """Those of all the adapters, active or not."""
        for layer in self.layers.by_name.values():
            for name, child in layer.named_children():
                if name != "base_layer":
                    yield from child.parameters()

    def ties(self) -> dict[int, int]:
        """The id of the input embedding by that of the output's, where the config ties them.

        They can be two objects all the same, because accelerate's meta device unties them.
        """
        found = {}
        for module in self._module.modules():
            if getattr(getattr(module, "config", None), "tie_word_embeddings", False):
                get_head = getattr(module, "get_output_embeddings", lambda: None)
                if (head := get_head()) is not None:
                    found[id(head.weight)] = id(module.get_input_embeddings().weight)  # type: ignore[operator]
        return found

    def active_tensors(self) -> Pairs:
        """What `adapter` needs, as the model holds it: perhaps sharded or paused."""
        names = (
            layer.key.format(half, adapter)
            for layer in self._active.values()
            for adapter in layer.adapters
            for half in "AB"
        )
        return [(name, self._state[name]) for name in names]

    @torch.no_grad()
    def adapter(self, values: Mapping[str, torch.Tensor]) -> Pairs:
        """The tensors of an `Adapter`, in the base's dtype. `values` are the `active_tensors`."""
        made = []
        for name, (adapters, key, key_in_file) in self._active.items():
            layer = self.layers.by_name[name]
            scales = [0 if layer.disable_adapters else layer.scaling[one] for one in adapters]
            rows = [values[key.format("A", one)] for one in adapters]
            columns = [
                values[key.format("B", one)] * scale
                for one, scale in zip(adapters, scales, strict=True)
            ]
            dtype = layer.get_base_layer().weight.dtype
            made.append((key_in_file.format("A"), _joined(rows, 0, self._rank).to(dtype)))
            made.append((key_in_file.format("B"), _joined(columns, 1, self._rank).to(dtype)))
        return made

    @functools.cached_property
    def _active(self) -> dict[str, _Layer]:
        found = {}
        for name, layer in self.layers.by_name.items():
            in_file = _FILE_PREFIX + name.removeprefix(self.layers.prefix)
            stem, end = ("lora_embedding_", "") if layer.lora_embedding_A else ("lora_", ".weight")
            if adapters := [one for one in layer.active_adapters if one in layer.r]:
                key, key_in_file = f"{name}.{stem}{{}}.{{}}{end}", f"{in_file}.{stem}{{}}{end}"
                found[name] = _Layer(adapters, key, key_in_file)
        return found

    @functools.cached_property
    def _rank(self) -> int:
        layers = self.layers.by_name
        return max(
            sum(layers[name].r[one] for one in active.adapters)
            for name, active in self._active.items()
        )


def _obstacle_of(layer: Any) -> str | None:
    lora = sys.modules["peft"].tuners.lora
    kinds = type(layer).__mro__  # FSDP2 gives a layer a subclass of its own
    if lora.Linear not in kinds and lora.Embedding not in kinds:
        return f"is no plain LoRA layer, but a {type(layer).__module__}.{type(layer).__name__}"
    if layer.merged:
        return "has its adapter merged"
    for adapter in layer.active_adapters:
        if variant := layer.lora_variant.get(adapter):
            return f"has a {type(variant).__name__}, and engines serve only plain LoRA"
        if layer.lora_bias.get(adapter):
            return "has lora_bias, and engines serve only plain LoRA"
    return None


def _joined(parts: list[torch.Tensor], dim: int, rank: int) -> torch.Tensor:
    """The parts side by side along `dim`, and zeros up to `rank`."""
    shape = list(parts[0].shape)
    shape[dim] = rank - sum(part.shape[dim] for part in parts)
    if shape[dim]:
        parts = [*parts, parts[0].new_zeros(shape)]
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]
