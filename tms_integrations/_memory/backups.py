"""Reads a paused tensor's values from its backup."""

import torch

from tms_integrations._native import abi, allocators, registry, transfers


def read_backup(
    tensor: torch.Tensor, zero_copy: bool, *, also_retained: bool = False
) -> torch.Tensor | None:
    """A paused tensor's values, or None if it is active or has no backup.

    With `also_retained`, an active tensor gives the values that it had at the last pause.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise ValueError(f"only dense tensors have a backup to read, not {tensor.layout} ones")
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    address = tensor.data_ptr()
    segment = registry.segment_at(address)
    if segment is None:
        raise ValueError("this tensor was not allocated in a region, so it has no backup")
    if not (segment.paused or also_retained):
        return None

    nbytes = reach(tensor)
    view = transfers.view_backup(address, nbytes) if zero_copy else None
    if view is not None:
        raw = torch.frombuffer(view, dtype=torch.uint8)
    else:
        with allocators.cpu_routed(abi.NO_ZONE):
            raw = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        if not transfers.read_backup(address, nbytes, raw.data_ptr()):
            return None
    return shaped_like(tensor, raw)


def reach(tensor: torch.Tensor) -> int:
    """The bytes from the start of a tensor's first value to the end of its last."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def shaped_like(tensor: torch.Tensor, raw: torch.Tensor) -> torch.Tensor:
    """The tensor's values, given a copy of the bytes in its reach."""
    values = raw.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
    if tensor.is_neg():
        values = -values
    return values.conj() if tensor.is_conj() else values
