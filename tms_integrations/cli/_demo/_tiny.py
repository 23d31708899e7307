"""A small transformer with seeded random weights, so that the demo downloads nothing."""

import torch
from torch import nn
from torch.nn import functional

from tms_integrations.cli._demo._model import CONTEXT

_VOCABULARY = 8192
_WIDTH = 512
_HEADS = 8
_LAYERS = 6
_SEQUENCES = 16  # as in a server, the cache has room for more sequences than are running


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.out = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.GELU(),
            nn.Linear(4 * _WIDTH, _WIDTH),
        )

    def forward(
        self, x: torch.Tensor, cache: torch.Tensor, position: torch.Tensor, visible: torch.Tensor
    ) -> torch.Tensor:
        query, key, value = self.qkv(x).view(3, _HEADS, 1, -1)
        keys, values = cache
        keys.index_copy_(1, position, key)
        values.index_copy_(1, position, value)
        mixed = functional.scaled_dot_product_attention(query, keys, values, attn_mask=visible)
        x = x + self.out(mixed.reshape(1, _WIDTH))
        return torch.add(x, self.mlp(x))


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, _WIDTH)
        self.positions = nn.Embedding(CONTEXT, _WIDTH)
        self.blocks = nn.ModuleList(_Block() for _ in range(_LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _VOCABULARY))

    def forward(
        self, token: torch.Tensor, position: torch.Tensor, caches: list[torch.Tensor]
    ) -> torch.Tensor:
        visible = (torch.arange(CONTEXT, device=position.device) <= position).view(1, CONTEXT)
        x = self.tokens(token) + self.positions(position)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, cache[0], position, visible)
        scores: torch.Tensor = self.head(x)[0]
        return scores


class TinyModel:
    def __init__(self) -> None:
        self.name = "built-in transformer with random weights"
        self.prompt = [1, 2, 3, 4]
        self.stop_token: int | None = None
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.module: nn.Module = _Transformer().eval()
        self._caches: list[torch.Tensor] = []

    def allocate_cache(self, device: torch.device) -> None:
        shape = (_SEQUENCES, 2, _HEADS, CONTEXT, _WIDTH // _HEADS)
        self._caches = [torch.empty(shape, device=device) for _ in range(_LAYERS)]

    def cache(self) -> list[torch.Tensor]:
        return self._caches

    def logits(self, token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.module(token, position, self._caches)
        return scores

    def render(self, tokens: list[int]) -> str:
        return " ".join(map(str, tokens))
