"""Turns whatever a trainer hands over into named tensors that can be read right now."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch

from tms_integrations import _memory, torch_memory_saver
from tms_integrations._torch import distributed, modes
from tms_integrations.errors import PausedMemoryError
from tms_integrations.rlhf import _adapters

_Tensors: TypeAlias = (
    torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]
)
Weights: TypeAlias = _Tensors | Callable[[], _Tensors]


def check_source(weights: object) -> None:
    plausible = callable(weights) or isinstance(weights, Iterable)
    if not plausible or isinstance(weights, str | bytes | torch.Tensor):
        raise TypeError(
            "weights are a module, a state dict, (name, tensor) pairs or a function that returns "
            f"one of these, not {type(weights).__name__}"
        )


def is_function(weights: object) -> bool:
    return callable(weights) and not isinstance(weights, torch.nn.Module)


def called(weights: Any) -> Any:
    """What the source returns if it is a function, and otherwise the source."""
    source = weights() if is_function(weights) else weights
    check_source(source)
    return source


def pairs_of(source: Any, uploader: _memory.Uploader) -> Iterable[Any]:
    """The items of a source that is no function, unchecked. They are a list if they all exist."""
    if isinstance(source, torch.nn.Module):
        read = functools.partial(_whole, uploader)
        return _adapters.merged(source, distributed.checkpoint_tensors(source), read)
    return list(source.items()) if isinstance(source, Mapping) else source


def sizes_of(pairs: Iterable[Any]) -> list[int] | None:
    """Each tensor's size, if that can be had without using the source up."""
    if not isinstance(pairs, list):
        return None
    with modes.no_subclass_torch_function():  # The guard of offloaded tensors is slow.
        return [tensor.numel() * tensor.element_size() for _, tensor in map(_checked, pairs)]


def readable(
    pairs: Iterable[Any], shapes: Mapping[str, torch.Size], uploader: _memory.Uploader
) -> Iterator[tuple[str, torch.Tensor]]:
    """Check each pair, also against the `shapes` of earlier pushes, and fetch its values."""
    if isinstance(pairs, list):
        tensors = (tensor for _, tensor in map(_checked, pairs))
        shards = ((one, distributed.local_shard(one)) for one in tensors)
        uploader.plan(whole if shard is None else shard for whole, shard in shards)
    seen = set()
    for pair in pairs:
        with modes.no_subclass_torch_function():
            name, tensor = _checked(pair)
            if name in seen:
                raise ValueError(f"the weights hold {name!r} twice")
            seen.add(name)
            _check_shape(name, tensor, shapes)
        yield name, _whole(uploader, name, tensor)
    if not seen:
        raise ValueError("the weights hold no tensor; an iterator can be pushed only once")


def check_readable(pairs: Iterable[Any], shapes: Mapping[str, torch.Size]) -> None:
    """Raise what `readable` would for one of the tensors, but without gathering any."""
    stats = functools.cache(_memory.stats)
    for name, tensor in map(_checked, pairs):
        _check_shape(name, tensor, shapes)
        shard = distributed.local_shard(tensor)
        local = tensor if shard is None else shard
        if (tag := _paused_tag(local)) and stats()[tag].undefined:
            _backup(name, local, tag)


def _check_shape(name: str, tensor: torch.Tensor, shapes: Mapping[str, torch.Size]) -> None:
    if tensor.shape != shapes.get(name, tensor.shape):
        raise ValueError(
            f"{name!r} has the shape {tuple(tensor.shape)}, "
            f"but the engine was given {tuple(shapes[name])} before"
        )


def _checked(pair: Any) -> tuple[str, torch.Tensor]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise TypeError(
            f"weights are (name, tensor) pairs, as from named_parameters(); got a "
            f"{type(pair).__name__} that is not one"
        )
    name, tensor = pair
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name!r} is a {type(tensor).__name__}, not a tensor")
    if tensor.is_meta:
        raise ValueError(f"{name!r} is on the meta device, so it has no values")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ValueError(f"{name!r} is sparse, nested or of a quantized dtype: make it dense")
    return name, tensor


def _whole(uploader: _memory.Uploader, name: str, tensor: torch.Tensor) -> torch.Tensor:
    shard = distributed.local_shard(tensor)
    values = _values(uploader, name, tensor if shard is None else shard)
    return values if shard is None else _gathered(tensor, values)


def _gathered(tensor: Any, shard: torch.Tensor) -> torch.Tensor:
    """The whole of a DTensor. This is a collective, so every rank of the mesh has to call it."""
    from torch.distributed.tensor import DTensor

    mesh = tensor.device_mesh
    with torch.no_grad():
        shard = shard.to(mesh.device_type)  # It may lie where the mesh's backend cannot read it.
        live = DTensor.from_local(
            shard, mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
        )
        return live.full_tensor()


def _values(uploader: _memory.Uploader, name: str, tensor: torch.Tensor) -> torch.Tensor:
    if (uploaded := uploader.read(tensor)) is not None:
        return uploaded
    tag = _paused_tag(tensor)
    return _backup(name, tensor, tag) if tag else tensor.detach()


def _paused_tag(tensor: torch.Tensor) -> str | None:
    segment = _memory.segment_at(tensor.data_ptr()) if _memory.any_paused() else None
    return segment.tag if segment and segment.paused else None


def _backup(name: str, tensor: torch.Tensor, tag: str) -> torch.Tensor:
    backup = torch_memory_saver.get_cpu_backup(tensor, zero_copy=True)
    if backup is None:
        raise PausedMemoryError(
            f"{name!r} cannot be pushed: its tag {tag!r} was paused without a backup. "
            "Give its region enable_cpu_backup=True, or push before pausing"
        )
    return backup
