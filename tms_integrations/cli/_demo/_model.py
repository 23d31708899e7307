"""What the demo needs from a language model."""

from typing import Protocol

import torch

CONTEXT = 512  # positions in the KV cache


class Model(Protocol):
    name: str
    prompt: list[int]
    stop_token: int | None
    module: torch.nn.Module

    def allocate_cache(self, device: torch.device) -> None:
        """Replace the KV cache by a new one of `CONTEXT` positions."""

    def cache(self) -> list[torch.Tensor]:
        """Return the KV cache's tensors. Zeroing them starts a new sequence."""

    def logits(self, token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        """Feed one token, and score the next. Both arguments have the shape (1,)."""

    def render(self, tokens: list[int]) -> str:
        """Return generated tokens as one line of text."""
