"""Fetches the tensors of a pushed adapter, for the engine's own LoRA code."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from tms_integrations._engines.client.protocol import Entry, Handle
from tms_integrations._torch import ipc


def read(source: Mapping[str, Any], rank: int, device: str = "cpu") -> dict[str, torch.Tensor]:
    """Copies of the tensors that `Adapter.source` describes. Each rank calls this exactly once.

    `rank` is this worker's place in `Traits.gpus`, and `device` is "cpu" or "cuda". The tensors may
    be views of one buffer.
    """
    if "file" in source:
        from safetensors.torch import load_file

        return {name: one.to(device, copy=True) for name, one in load_file(source["file"]).items()}
    entries = [
        Entry(name, getattr(torch, dtype), tuple(shape), offset)
        for name, dtype, shape, offset in source["entries"]
    ]
    nbytes = max(entry.offset + entry.nbytes for entry in entries)
    lent = _opened(source["handles"][rank], nbytes)
    pinned = lent.is_cuda and device == "cpu"
    own = torch.empty(nbytes, dtype=torch.uint8, device=device, pin_memory=pinned).copy_(lent)
    if own.is_cuda:
        torch.cuda.current_stream().synchronize()  # The trainer may free its buffer after the call.
    return {
        one.name: own[one.offset : one.offset + one.nbytes].view(one.dtype).view(one.shape)
        for one in entries
    }


def _opened(fields: list[Any], nbytes: int) -> torch.Tensor:
    handle: Any = Handle._make(
        bytes.fromhex(one) if isinstance(one, str) else one for one in fields
    )
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    arguments = ipc.rebuild_args(handle, torch.uint8, (nbytes,), 0, gpu)
    tensor: torch.Tensor = rebuild_cuda_tensor(*arguments)  # type: ignore[no-untyped-call]
    return tensor
