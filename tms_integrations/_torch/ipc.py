"""torch's private calls for sharing GPU memory with another process by CUDA IPC."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.multiprocessing import reductions


class Export:
    """Handles with which other processes open `storage`, each handle once.

    torch frees an exported slice's parent only when every reader has closed its view. So this
    exports a slice of a slice, and a weak reference to the parent shows when reuse is safe.
    Checked on torch 2.11 and 2.14.
    """

    def __init__(self, storage: torch.UntypedStorage, count: int) -> None:
        parent = storage[:]
        self._parent = reductions.StorageWeakRef(parent)
        self._slice = parent[:]
        self.handles = [self._slice._share_cuda_()[1:6] for _ in range(count)]
        # A process cannot open its own handle, so a reader in this one needs torch's cache.
        memory, _, offset, *_ = self.handles[0]
        # torch 2.14 starts the cache's key with the reader's device, and torch 2.11 does not.
        readers = range(max(1, torch.cuda.device_count()))
        for key in ((memory, offset), *((device, memory, offset) for device in readers)):
            reductions.shared_cache[key] = reductions.StorageWeakRef(self._slice)

    def close(self) -> None:
        """Call once the readers have opened their handles."""
        vars(self).pop("_slice", None)

    def is_read(self) -> bool:
        """Whether a reader still has a view, or has yet to open its handle."""
        if not self._parent.expired():
            torch.cuda.ipc_collect()
        return not self._parent.expired()


def rebuild_args(
    handle: Sequence[Any], dtype: torch.dtype, shape: Sequence[int], start: int, device: int | str
) -> tuple[Any, ...]:
    """The arguments with which `rebuild_cuda_tensor` makes a view, `start` bytes into an export.

    Checked on torch 2.11 and 2.14.
    """
    memory, nbytes, offset, *counter = handle
    strides = torch.empty(shape, device="meta").stride()
    view = (torch.Tensor, shape, strides, start // dtype.itemsize)
    storage = (torch.storage.TypedStorage, dtype, device, memory, nbytes, offset)
    # The view needs no gradient and no event, because its contents are complete when it is sent.
    return (*view, *storage, False, *counter, b"", False)


class SharedTensor:
    """Unpickles as the CUDA tensor that `rebuild_args` describes. Checked on 2.11 and 2.14."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self._args = args

    def __reduce__(self) -> tuple[Any, ...]:
        return reductions.rebuild_cuda_tensor, self._args


def share_result(storage: torch.UntypedStorage, handle: bytes, ticket: int) -> tuple[Any, ...]:
    """What `_share_cuda_` returns, for a handle that is not CUDA's. Checked on 2.11 and 2.14.

    The handle and the ticket also stand for torch's counter of readers. There is no event.
    """
    return storage.device.index, handle, storage.nbytes(), 0, handle, ticket, b"", False


def handle_and_ticket(shared: Sequence[Any]) -> tuple[Any, Any]:
    """Takes them out of a `share_result` again."""
    return shared[1], shared[5]


def all_gpu_uuids() -> list[str]:
    """Includes the GPUs that CUDA_VISIBLE_DEVICES hides. Checked on torch 2.11 and 2.14."""
    with contextlib.suppress(OSError):
        return [uuid.removeprefix("GPU-") for uuid in torch.cuda._raw_device_uuid_nvml() or ()]
    return []
