"""A worker's answers to `Client.ask_ranks`. None of them changes a weight."""

from collections.abc import Mapping
from typing import Any

import torch

from tms_integrations import _memory
from tms_integrations._engines.client.protocol import PROBE
from tms_integrations._engines.digests import digests
from tms_integrations._engines.plugin import adapters, placement
from tms_integrations._engines.plugin.parameters import in_tag
from tms_integrations._engines.plugin.weights import WEIGHTS, WeightState
from tms_integrations.errors import PausedMemoryError

_Places = Mapping[str, list[placement.Piece] | str]


def answer(question: Mapping[str, Any], state: WeightState, rank: int) -> Any:
    """Call on the thread that runs the model. `rank` is this worker's place in `Traits.gpus`."""
    if question["kind"] == "probe":
        (probe,) = adapters.read(question["source"], rank).values()
        return bytes(probe.tolist()) == PROBE
    if not state.resident:
        raise PausedMemoryError("the weights are released")
    stand_ins = {
        name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
        for name, (dtype, shape) in question["tensors"].items()
    }
    places = placement.locate(state.models.target(), stand_ins)
    return _digests(places) if question["kind"] == "digests" else _offers(places, stand_ins)


def _offers(places: _Places, stand_ins: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """What another process needs to map each tensor."""
    found = {
        name: pieces if isinstance(pieces, str) else _to_offer(stand_ins[name], pieces)
        for name, pieces in places.items()
    }
    views = {name: view for name, view in found.items() if isinstance(view, torch.Tensor)}
    return found | dict(zip(views, _memory.export_tensors([*views.values()]), strict=True))


def _to_offer(stand_in: torch.Tensor, pieces: list[placement.Piece]) -> torch.Tensor | str:
    view = placement.whole_view(stand_in, pieces)
    if view is None:
        return "the engine's rank holds it sharded or in another layout"
    if view.dtype != stand_in.dtype:
        return f"it is {stand_in.dtype} in the model, and {view.dtype} in the engine"
    if not (view.is_cuda and in_tag(WEIGHTS, {"": view})):
        return f"the engine keeps it outside the GPU memory of the tag {WEIGHTS!r}"
    return view


def _digests(places: _Places) -> dict[str, Any]:
    """For each piece: where it lies in the checkpoint's tensor, its dtype here, and its digest."""
    found = {name: pieces for name, pieces in places.items() if not isinstance(pieces, str)}
    in_turn = iter(digests(piece.place for pieces in found.values() for piece in pieces))
    return dict(places) | {
        name: [
            {
                "view": [list(part.shape), list(part.stride()), part.storage_offset()],
                "dtype": str(place.dtype).removeprefix("torch."),
                "digest": next(in_turn),
            }
            for part, place in pieces
        ]
        for name, pieces in found.items()
    }
