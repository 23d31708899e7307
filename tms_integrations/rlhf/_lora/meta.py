"""Values for what a model on the meta device cannot get from an engine. The model is not changed.

Each function returns the values on the CPU, by the id of the tensor that they are for.
"""

import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch

from tms_integrations._torch import distributed
from tms_integrations.rlhf._lora.errors import CannotShareError

_Values = dict[int, torch.Tensor]


def new_adapters(model: torch.nn.Module, layers: Collection[Any]) -> _Values:
    """The adapters' first values, which peft lost when it moved them to the meta device."""
    modules = distributed.checkpoint_modules(model).values()
    configs: Any = next((one.peft_config for one in modules if hasattr(one, "peft_config")), {})
    values: _Values = {}
    for layer in (one for one in layers if any(each.is_meta for each in _adapter_tensors(one))):
        twin = distributed.copy_of_module(layer, _on_cpu_unless_in(layer.get_base_layer()))
        for adapter in twin.r:
            how = configs[adapter].init_lora_weights
            if how not in (True, "gaussian"):
                raise CannotShareError(
                    f"init_lora_weights={how!r} has no effect on the meta device. Call "
                    "share_weights() before peft wraps the model"
                )
            twin.reset_lora_parameters(adapter, how)
        pairs = zip(_adapter_tensors(layer), _adapter_tensors(twin), strict=True)
        values |= {id(own): made.detach() for own, made in pairs if own.is_meta}
    return values


def _adapter_tensors(layer: Any) -> Iterator[torch.Tensor]:
    return (one for name, one in layer.named_parameters() if not name.startswith("base_layer."))


def _on_cpu_unless_in(base: torch.nn.Module) -> Any:
    kept = set(map(id, [*base.parameters(), *base.buffers()]))
    return lambda one: torch.empty_like(one, device="meta" if id(one) in kept else "cpu")


def computed_buffers(model: torch.nn.Module, loaded: Collection[int]) -> _Values:
    """The buffers that no checkpoint holds, such as rotary frequencies. `loaded` are the others.

    A module computes them over zeros and again over ones, which shows any that it leaves out.
    """
    modules, values = distributed.checkpoint_modules(model), {}
    for path, module in modules.items():
        own = (*module.named_buffers(recurse=False), *vars(module).items())
        missing = {
            name: one
            for name, one in own
            if isinstance(one, torch.Tensor) and one.is_meta and id(one) not in loaded
        }
        if not missing:
            continue
        first, second = (_initialized(modules, path, missing, fill) for fill in (0, 1))
        for name, tensor in missing.items():
            made = getattr(first, name)
            if made.is_meta or not torch.equal(made, getattr(second, name)):
                raise CannotShareError(
                    f"{path}.{name} is on the meta device, and neither a checkpoint nor its module "
                    "gives its values. Make the model under accelerate.init_empty_weights(), "
                    "which computes buffers as usual"
                )
            values[id(tensor)] = made
    return values


def _initialized(
    modules: dict[str, Any], path: str, missing: dict[str, torch.Tensor], fill: int
) -> torch.nn.Module:
    """A copy of a module, on which its own initialisation has run."""
    twin: Any = distributed.copy_of_module(
        modules[path], lambda one: torch.empty_like(one, device="meta")
    )
    for name, tensor in missing.items():
        # Engines keep rotary frequencies in float32, but model.to(torch.bfloat16) casts them too.
        dtype = torch.float32 if name.endswith("inv_freq") else tensor.dtype
        setattr(twin, name, torch.full(tensor.shape, fill, dtype=dtype, device="cpu"))
    transformers: Any = sys.modules.get("transformers")
    owners = [
        one
        for name, one in modules.items()
        if f".{path}.".startswith(f".{name}." if name else ".")
        and transformers is not None
        and isinstance(one, transformers.PreTrainedModel)
    ]
    with torch.no_grad(), torch.device("cpu"):
        if owners:
            owners[-1]._init_weights(twin)
        elif hasattr(twin, "reset_parameters"):
            twin.reset_parameters()
    return twin  # type: ignore[no-any-return]
