"""Checksums, by which a trainer and an engine compare weights without moving them."""

import math
from collections.abc import Iterable

import torch

_MOST_COLUMNS = 512


def digests(tensors: Iterable[torch.Tensor]) -> list[int]:
    """A number for each tensor's bytes and their order. It is computed where the tensor lies."""
    found = [_digest(tensor) for tensor in tensors]
    return torch.stack([one.to(found[0].device) for one in found]).tolist() if found else []


def _digest(tensor: torch.Tensor) -> torch.Tensor:
    """Sums the rows and the columns of a table of 64-bit words, and weighs each by its place."""
    if not tensor.numel():
        return tensor.new_zeros((), dtype=torch.int64)
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if data.numel() % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-data.numel() % 8)])
    words = data.view(torch.int64)
    table = words.view(-1, math.gcd(len(words), _MOST_COLUMNS))
    sums = torch.cat([table.sum(0), table.sum(1)])
    sums ^= sums >> 29  # Otherwise changes in the words' top bits would cancel each other.
    return (sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum()
