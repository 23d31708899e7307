"""Asks an engine's ranks about a checkpoint's tensors. `plugin.questions` answers."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from tms_integrations._engines.client.protocol import Client

if TYPE_CHECKING:
    import torch

_NAMES_PER_QUESTION = 256  # so that the answer stays within the size that `ask_ranks` allows


def ask_about(
    client: Client, kind: Literal["digests", "offers"], tensors: Mapping[str, "torch.Tensor"]
) -> dict[str, dict[int, Any]]:
    """For each name, the answers of the ranks that have a use for it, by their place.

    Only the tensors' shapes and dtypes are sent. An answer that is text says why there is no other.
    """
    answers: dict[str, dict[int, Any]] = {name: {} for name in tensors}
    names = list(tensors)
    for start in range(0, len(names), _NAMES_PER_QUESTION):
        described = {
            name: [str(tensors[name].dtype).removeprefix("torch."), list(tensors[name].shape)]
            for name in names[start : start + _NAMES_PER_QUESTION]
        }
        for rank, reply in enumerate(client.ask_ranks({"kind": kind, "tensors": described})):
            for name, answer in reply.items():
                answers[name][rank] = answer
    return answers
