"""The GPU buffers in which buckets are filled, and lent to the engines."""

import functools

import torch

from tms_integrations import torch_memory_saver
from tms_integrations._engines.client.protocol import Handle
from tms_integrations._torch import ipc
from tms_integrations._torch.gpus import gpu_uuid as gpu_uuid


class Buffer:
    """Ordinary GPU memory, whatever region or pause the caller is in.

    An engine may keep a view after it has answered, because some loaders hold the first part of a
    fused parameter until the second arrives. `on_loan` tells when the buffer can be written again.
    """

    def __init__(self, nbytes: int, device: torch.device) -> None:
        with torch_memory_saver.disable(), torch.inference_mode(False):
            self.bytes = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.nbytes = nbytes
        self._exports: list[ipc.Export] = []

    def lend(self, count: int) -> list[Handle]:
        """Handles that are each to be opened once, by one reader, before `recall`."""
        self._exports.append(ipc.Export(self.bytes.untyped_storage(), count))
        return [Handle(*fields) for fields in self._exports[-1].handles]

    def recall(self) -> None:
        for export in self._exports:
            export.close()

    def on_loan(self) -> bool:
        self._exports = [export for export in self._exports if export.is_read()]
        return bool(self._exports)

    def free(self) -> None:
        """Free the memory even if a handle was never opened, when torch would keep it."""
        self.bytes.untyped_storage().resize_(0)


def default_device() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def device_in_use() -> torch.device | None:
    """None in a process that has not touched CUDA, because no GPU is its own."""
    return (
        None if torch.cuda.is_available() and not torch.cuda.is_initialized() else default_device()
    )


def wait_for_copies(device: torch.device) -> None:
    torch.cuda.current_stream(device).synchronize()


@functools.cache
def host_gpu_uuids() -> tuple[str, ...]:
    uuids = [gpu_uuid(torch.device("cuda", i)) for i in range(torch.cuda.device_count())]
    return tuple(dict.fromkeys(uuids + ipc.all_gpu_uuids()))
