"""Finds out from a source of weights which ranks of the trainer push it together."""

import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from tms_integrations._offload import TrainerState
from tms_integrations._torch import distributed
from tms_integrations.rlhf import _sources
from tms_integrations.rlhf._crew import ALONE, Crew

# In seconds. A rank that drives engines is often the last, because it generates. Both are far below
# the timeout of a collective, in which the missing ranks may be waiting.
_DRIVER_WAITS, _OTHERS_WAIT = 30, 120
# A crew counts its calls, so it has to outlive the Rollouts that use it.
_crews: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Crew]] = weakref.WeakKeyDictionary()


def crew_of_step(weights: object, trainer: TrainerState | None, drives_engines: bool) -> Crew:
    """A function or an iterator cannot be looked into yet, so the trainer speaks for it.

    Without a trainer, some ranks may make no step and only push. The first step finds that out.
    """
    if not _has_other_ranks():
        return ALONE
    tensors = _visible(weights)
    if tensors is None and trainer is not None:
        tensors = [tensor for thing in trainer.things for tensor in _visible(thing) or [thing]]
    crew = _crew_of(tensors or [])
    if crew.alone or trainer is not None:
        return crew
    return crew if crew.roll_call(_DRIVER_WAITS if drives_engines else _OTHERS_WAIT) else ALONE


def crew_of_push(weights: _sources.Weights) -> tuple[_sources.Weights, Crew]:
    """Also returns the source to read in place of `weights`. An iterator's first item decides."""
    source = _sources.called(weights)
    if not _has_other_ranks():
        return source, ALONE
    tensors = _visible(source)
    if tensors is None:
        rest = iter(source)
        first = list(itertools.islice(rest, 1))
        tensors, source = _visible(first), itertools.chain(first, rest)
    return source, _crew_of(tensors or [])


def agreed(pairs: Iterable[Any], shapes: Mapping[str, torch.Size], crew: Crew) -> Iterable[Any]:
    """`pairs`, with no DTensor before all ranks can read it. A gather would wait for ever."""
    if crew.alone:
        return pairs
    if not isinstance(pairs, list):
        return _agreed_one_by_one(pairs, shapes, crew)
    _sources.check_readable(pairs, shapes)
    crew.meet()
    return pairs


def _agreed_one_by_one(
    pairs: Iterable[Any], shapes: Mapping[str, torch.Size], crew: Crew
) -> Iterator[Any]:
    for pair in pairs:
        _sources.check_readable([pair], shapes)
        if distributed.local_shard(pair[1]) is not None:
            crew.meet()
        yield pair


def _has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _visible(source: Any) -> list[Any] | None:
    """The source's tensors, or None if they cannot be seen without running or using it up."""
    if isinstance(source, torch.nn.Module):
        return list(source.parameters())
    if isinstance(source, Mapping):
        return list(source.values())
    if isinstance(source, list | tuple):
        return [pair[-1] for pair in source if isinstance(pair, list | tuple) and pair]
    return None


def _crew_of(tensors: Iterable[Any]) -> Crew:
    meshes = [one.device_mesh for one in tensors if distributed.local_shard(one) is not None]
    if not meshes:
        return ALONE
    ranks = tuple(sorted(max(meshes, key=lambda mesh: mesh.size()).mesh.flatten().tolist()))
    known = _crews.setdefault(dist.group.WORLD, {})
    return known.setdefault(ranks, Crew(ranks, dist.get_rank()))
