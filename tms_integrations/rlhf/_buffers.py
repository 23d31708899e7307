"""GPU buffers that other processes read by CUDA IPC, and knowing when they have let go."""

from __future__ import annotations

import contextlib
import functools

import torch
from torch.multiprocessing import reductions

from tms_integrations import torch_memory_saver
from tms_integrations._engines.client import Handle


class Buffer:
    """Ordinary GPU memory, whatever region or pause the caller is in.

    An engine may keep a view after it has answered: some loaders hold one tensor until its partner
    arrives. torch counts the readers of an exported storage, but shows the count only by when it
    lets the storage go. So we export slices of a slice, and watch for the middle one to die.
    """

    def __init__(self, nbytes: int, device: torch.device) -> None:
        with torch_memory_saver.disable(), torch.inference_mode(False):
            self.bytes = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.nbytes = nbytes
        self._exports: list[torch.UntypedStorage] = []
        self._loans: list[reductions.StorageWeakRef] = []

    def lend(self, count: int) -> list[Handle]:
        """Handles that are each to be opened once, by one reader, before `recall`."""
        loan = self.bytes.untyped_storage()[:]
        export = loan[:]
        self._loans.append(reductions.StorageWeakRef(loan))
        self._exports.append(export)
        handles = [Handle(*export._share_cuda_()[1:6]) for _ in range(count)]
        # A process cannot open its own handle. An engine that runs in ours looks here first.
        key = (handles[0].memory, handles[0].offset)
        # Newer releases of torch put the reader's device before the key.
        readers = range(max(1, torch.cuda.device_count()))
        for each in (key, *((device, *key) for device in readers)):
            reductions.shared_cache[each] = reductions.StorageWeakRef(export)
        return handles

    def recall(self) -> None:
        self._exports.clear()

    def on_loan(self) -> bool:
        if not all(loan.expired() for loan in self._loans):
            torch.cuda.ipc_collect()
        self._loans = [loan for loan in self._loans if not loan.expired()]
        return bool(self._loans)

    def free(self) -> None:
        """Also frees a buffer whose handles were never opened, which torch would keep for ever."""
        self.bytes.untyped_storage().resize_(0)


def default_device() -> torch.device:
    if not torch.cuda.is_available():
        raise RuntimeError(
            "CUDA IPC needs a GPU in the trainer's process: "
            "pass transport='disk' and a checkpoint_dir instead"
        )
    return torch.device("cuda", torch.cuda.current_device())


def wait_for_copies(device: torch.device) -> None:
    torch.cuda.current_stream(device).synchronize()


def gpu_uuid(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


@functools.cache
def host_gpu_uuids() -> tuple[str, ...]:
    """Also those that CUDA_VISIBLE_DEVICES hides from this process."""
    uuids = [gpu_uuid(torch.device("cuda", i)) for i in range(torch.cuda.device_count())]
    with contextlib.suppress(OSError):
        uuids += [uuid.removeprefix("GPU-") for uuid in torch.cuda._raw_device_uuid_nvml() or ()]
    return tuple(dict.fromkeys(uuids))
