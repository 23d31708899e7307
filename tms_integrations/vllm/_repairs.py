"""The hooks of `_targets.repairs`, which make older releases do what newer ones do."""

from collections.abc import Callable
from typing import Any

import torch

from tms_integrations import _memory


def count_mapped_memory(original: Callable[[Any], None], snapshot: Any) -> None:
    """torch still counts the whole of a segment that our core has shrunk.

    vLLM would take the difference off the memory outside torch, and make its KV cache that much
    too large.
    """
    original(snapshot)
    device = _memory.device_number(snapshot.device_)
    tagged = (one.size for one in _memory.segments() if one.device == device and not one.paused)
    snapshot.torch_memory = _memory.stats().untagged_bytes + sum(tagged)
    snapshot.non_torch_memory = snapshot.cuda_memory - snapshot.torch_memory


def start_from_zeros(original: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
    """A push may leave out what was zero before, such as padding, so that has to be zero again."""
    tensor = original(*args)
    tensor.data.zero_()
    return tensor
