"""Frees, or else reports, the memory that torch still holds after a trainer's pause."""

import torch

from tms_integrations import _memory
from tms_integrations._base.log import logger
from tms_integrations._base.units import format_bytes
from tms_integrations._torch import allocator, workspaces

_NORMAL_BYTES = 200 * 2**20  # cuBLAS's workspaces, and small tensors such as the loss
_CHANGE_BYTES = 64 * 2**20


def _left_bytes() -> int:
    """In torch's default pool. Other pools are not the trainer's: an engine may have its own."""
    ordinary = (one for one in allocator.segments() if not any(one["segment_pool_id"]))
    return sum(one["total_size"] for one in ordinary if not _memory.segment_at(one["address"]))


class Leftovers:
    def __init__(self, tag: str) -> None:
        self._tag = tag
        self._reserved = 0  # at the last look
        self._reported = 0

    def check(self) -> None:
        """A close look takes a snapshot of torch's allocator, so it waits for a change in size."""
        if abs(torch.cuda.memory_reserved() - self._reserved) < _CHANGE_BYTES:
            return
        left = _left_bytes()
        if left > _NORMAL_BYTES and workspaces.free_unless_captured():
            _memory.trim()
            workspaces.make_for_backward()
            left = _left_bytes()
        self._reserved = torch.cuda.memory_reserved()
        if left > max(_NORMAL_BYTES, 2 * self._reported):
            self._reported = left
            logger.warning(
                "%r is paused, but torch still holds %s of GPU memory for tensors that were not "
                "given to offload(), such as a batch or the model's last output. Delete them "
                "before the pause, or give them to offload()",
                self._tag,
                format_bytes(left),
            )
