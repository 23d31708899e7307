"""A worker's answers to `Client.ask_ranks`. None of them changes a weight."""

from collections.abc import Mapping
from typing import Any

from tms_integrations._engines.client.protocol import PROBE
from tms_integrations._engines.plugin import adapters
from tms_integrations._engines.plugin.weights import WeightState


def answer(question: Mapping[str, Any], state: WeightState, rank: int) -> Any:
    """Call on the thread that runs the model. `rank` is this worker's place in `Traits.gpus`."""
    (probe,) = adapters.read(question["source"], rank).values()
    return bytes(probe.tolist()) == PROBE
