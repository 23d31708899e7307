"""Finds where a worker holds each tensor of a checkpoint, by a dry run of `load_weights`.

So no table of names is needed: fused, padded and sharded parameters all show in the copies that the
model's own loader would make.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tms_integrations._engines.plugin.parameters import address_of, is_quantized
from tms_integrations._torch.distributed import shallow_copy
from tms_integrations._torch.dry_run import DryRun, Write, alias_of
from tms_integrations._torch.watching import Use, watch

# On CUDA, these leave a weight as it was loaded.
PLAIN_METHODS = ("NoneType", "UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")
_CONVERTED = "the engine converts it while loading"


class Piece(NamedTuple):
    part: torch.Tensor  # a view of the checkpoint's tensor, on the meta device
    place: torch.Tensor  # the view of the engine's memory that holds it


def locate(model: Any, stand_ins: Mapping[str, torch.Tensor]) -> dict[str, list[Piece] | str]:
    """Each tensor's pieces, or the reason why the worker does not hold its values as they are.

    `stand_ins` are on the meta device. A name that the model has no use for is left out.
    """
    if any(map(is_quantized, model.modules())):
        return dict.fromkeys(stand_ins, "the engine's model is quantized")
    twin = _without_adapters(model, {})
    try:
        return _traced(twin, stand_ins, list(stand_ins.items()))
    except Exception:
        pass  # One unknown name may stop a loader, so each is tried alone.
    found: dict[str, list[Piece] | str] = {}
    for name, stand_in in stand_ins.items():
        use = Use()
        try:
            found |= _traced(twin, {name: stand_in}, [(name, watch(stand_in, use))])
        except Exception as error:
            if use.seen:
                found[name] = f"the engine's loader refuses it ({type(error).__name__}: {error})"
    return found


def whole_view(stand_in: torch.Tensor, pieces: Sequence[Piece]) -> torch.Tensor | None:
    """The engine's memory as the checkpoint's tensor, if it holds all of that in the same order."""
    by_start = collections.defaultdict[tuple[int, int], list[Piece]](list)
    for piece in pieces:
        part, place = piece
        if part.is_contiguous() and place.is_contiguous() and part.numel() == place.numel():
            start = int(place.storage_offset()) - int(part.storage_offset())
            by_start[address_of(place), start].append(piece)
    for (_, start), neighbours in by_start.items():
        parts = {part.storage_offset(): part.numel() for part, _ in neighbours}
        if sum(parts.values()) == stand_in.numel():
            return neighbours[0].place.detach().as_strided(stand_in.shape, stand_in.stride(), start)
    return None


def _without_adapters(module: Any, aliases: dict[int, torch.Tensor]) -> Any:
    """A copy on the same memory, in which each LoRA layer gives way to the layer that it wraps.

    Whatever a loader assigns to the copy, or to the `data` of its parameters, is lost with it.
    """
    children = dict(module.named_children())
    if "base_layer" in children:
        return _without_adapters(children["base_layer"], aliases)
    twin = shallow_copy(module)
    vars(twin).pop("load_weights", None)  # Such a replacement is bound to the real module.
    for name, child in module._modules.items():
        if child is not None:
            twin._modules[name] = _without_adapters(child, aliases)
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        twin._parameters[name] = aliases.setdefault(id(parameter), alias_of(parameter))
    return twin


def _traced(
    model: Any, stand_ins: Mapping[str, torch.Tensor], pairs: list[tuple[str, torch.Tensor]]
) -> dict[str, list[Piece] | str]:
    """`pairs` are what the loader gets: the stand-ins, or views of them."""
    with torch.no_grad(), DryRun(stand_ins) as run:
        model.load_weights(pairs)
    methods = {
        address_of(tensor): type(getattr(module, "quant_method", None)).__name__
        for module in model.modules()
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    }
    reasons = dict.fromkeys(run.computed_on, _CONVERTED)
    pieces = collections.defaultdict[str, list[Piece]](list)
    earlier = collections.defaultdict[int, list[Write]](list)
    for write in run.writes:
        address = address_of(write.place)
        if write.name is None or write.part is None:
            overwritten = (one for one in earlier[address] if _overlap(one.place, write.place))
            reasons.update((str(one.name), _CONVERTED) for one in overwritten)
        elif address not in methods or write.part.dtype != stand_ins[write.name].dtype:
            reasons[write.name] = _CONVERTED
        elif methods[address] not in PLAIN_METHODS:
            reasons[write.name] = f"the engine's {methods[address]} may repack it after loading"
        else:
            pieces[write.name].append(Piece(write.part, write.place))
            earlier[address].append(write)
    return {**pieces, **reasons}


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    def end(tensor: torch.Tensor) -> int:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        last = sum((size - 1) * stride for size, stride in steps)
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    if not (first.numel() and second.numel()):
        return False
    return first.data_ptr() < end(second) and second.data_ptr() < end(first)
