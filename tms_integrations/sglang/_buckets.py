"""A bucket as SGLang's two kinds of update take it."""

import pickle
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from tms_integrations._engines.client.protocol import Entry, Handle

BACKEND = "nccl"


def payload(entries: Sequence[Entry], handle: Handle, gpu: str) -> bytes:
    """One rank's bucket, built only of what SGLang's unpickler admits and without importing it.

    The rank opens it on `gpu`.
    """
    import torch

    from tms_integrations._torch import ipc

    metadata = [
        SimpleNamespace(
            name=entry.name,
            shape=torch.Size(entry.shape),
            dtype=entry.dtype,
            start_idx=entry.offset,
            end_idx=entry.offset + entry.nbytes,
            numel=entry.nbytes,
        )
        for entry in entries
    ]
    # SGLang accepts a UUID for the device, so the two processes may number GPUs differently.
    tensor = ipc.SharedTensor(ipc.rebuild_args(handle, torch.uint8, (handle.nbytes,), 0, gpu))
    return pickle.dumps({"flattened_tensor": tensor, "metadata": metadata}, protocol=4)


def in_broadcast_order(entries: Sequence[Entry]) -> list[Entry]:
    """A broadcast has no gaps, so its tensors are aligned only if the widest types come first."""
    return sorted(entries, key=lambda entry: -entry.dtype.itemsize)


def broadcast_fields(entries: Sequence[Entry]) -> dict[str, Any]:
    ordered = in_broadcast_order(entries)
    return {
        "names": [entry.name for entry in ordered],
        "dtypes": [str(entry.dtype).removeprefix("torch.") for entry in ordered],
        "shapes": [list(entry.shape) for entry in ordered],
    }
