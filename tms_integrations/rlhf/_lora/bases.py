"""Finds out whether an engine holds the trainer's base, without moving either copy."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tms_integrations import _memory
from tms_integrations._engines.client.questions import ask_about
from tms_integrations._engines.digests import digests
from tms_integrations._engines.wording import some_of
from tms_integrations._torch import distributed, modes
from tms_integrations._torch.read_only import ReadOnly
from tms_integrations.rlhf import _sources
from tms_integrations.rlhf._replica import Replica

_Tensors = Mapping[str, torch.Tensor]
_DIGEST = "_tms_digest"  # where a shared weight keeps its digest, since it cannot change


def fingerprint(base: _Tensors) -> int:
    """Changes when this rank's part of the base does, whatever wrote to it."""
    shards = {name: distributed.local_shard(tensor) for name, tensor in base.items()}
    local = {name: base[name] if one is None else one for name, one in shards.items()}
    unknown = {name: one for name, one in local.items() if _DIGEST not in vars(one)}
    with _values_of(unknown) as values:
        found = dict(zip(unknown, digests(tensor for _, tensor in values), strict=True))
    for name, tensor in local.items():
        if isinstance(tensor, ReadOnly):
            found[name] = vars(tensor).setdefault(_DIGEST, found.get(name))
    return hash(tuple((name, found[name]) for name in base))


def difference(replica: Replica, base: _Tensors) -> str | None:
    """Why the replica's weights cannot be taken for `base`, or None if they are the same."""
    if replica.base_id is None:
        return "its weights are undefined or half-updated"
    if any(distributed.local_shard(tensor) is not None for tensor in base.values()):
        return "a sharded model cannot be compared with its weights"
    replica.wake_weights()
    answers = ask_about(replica.client, "digests", base)
    for name, by_rank in answers.items():
        if reason := next((one for one in by_rank.values() if isinstance(one, str)), None):
            return f"{name} cannot be compared, because {reason}"
    held = {name: tensor for name, tensor in base.items() if answers[name]}
    with modes.no_subclass_torch_function():
        tied = {tensor.data_ptr() for tensor in held.values()}
        unknown = [
            name
            for name, tensor in base.items()
            if isinstance(tensor, torch.nn.Parameter) and tensor.data_ptr() not in tied
        ]
    if unknown:
        return f"it has no use for {some_of(unknown)}"
    pieces = {name: [one for each in answers[name].values() for one in each] for name in held}
    with _values_of(held) as values:
        own = iter(digests(_cut(tensor, one) for name, tensor in values for one in pieces[name]))
    other = {name for name in held for one in pieces[name] if one["digest"] != next(own)}
    return f"it has other values in {some_of(other)}" if other else None


def _cut(tensor: torch.Tensor, piece: Mapping[str, Any]) -> torch.Tensor:
    """The values that one of the engine's ranks should hold, in the dtype that it has."""
    shape, stride, offset = piece["view"]
    whole = tensor.contiguous()
    part = whole.as_strided(shape, stride, whole.storage_offset() + offset)
    return part.to(getattr(torch, piece["dtype"]))


@contextlib.contextmanager
def _values_of(tensors: _Tensors) -> Iterator[Iterator[tuple[str, torch.Tensor]]]:
    """Paused tensors are read from their backup."""
    with contextlib.closing(_memory.Uploader()) as uploader:
        yield _sources.readable(list(tensors.items()), {}, uploader) if tensors else iter(())
