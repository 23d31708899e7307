"""Offers of tensors, as plain data that can travel through an engine's RPC."""

from collections.abc import Sequence
from typing import TypedDict

import torch

from tms_integrations._memory import checks
from tms_integrations._memory.sharing import holder, offers, owner, sending
from tms_integrations._torch.compiler import never_compiled
from tms_integrations._torch.tensors import own_storage


class TensorOffer(TypedDict):
    """What another process needs to open a tensor. JSON, msgpack and pickle all carry it."""

    storage: offers.StorageOffer
    dtype: str  # as in "bfloat16"
    shape: list[int]
    stride: list[int]
    offset: int  # in elements


@never_compiled
def export_tensors(tensors: Sequence[torch.Tensor], *, writable: bool = False) -> list[TensorOffer]:
    """Offer GPU tensors under tags to the other processes of this user.

    An offer holds nothing. It can be opened any number of times, for as long as the storage lives,
    whenever its tag is active. This waits for the device, so that holders see all earlier writes.

    Raises:
        ValueError: A tensor is not a plain one, or is not on a GPU under a tag.
        PausedMemoryError: A tag is paused.
    """
    checks.require_no_capture("share a tensor")
    made = [_offer(tensor, writable) for tensor in tensors]
    for device in {tensor.device for tensor in tensors}:
        torch.cuda.synchronize(device)
    owner.start()
    return made


def _offer(tensor: torch.Tensor, writable: bool) -> TensorOffer:
    storage = own_storage(tensor)
    if storage is None or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        raise ValueError("only plain, dense tensors can be shared")
    return TensorOffer(
        storage=offers.make(storage, writable),
        dtype=str(tensor.dtype).removeprefix("torch."),
        shape=[*tensor.shape],
        stride=[*tensor.stride()],
        offset=int(tensor.storage_offset()),
    )


@never_compiled
def import_tensors(wanted: Sequence[TensorOffer]) -> list[torch.Tensor]:
    """Open all of the offers or none. The memory is held for as long as any tensor lies on it.

    Unless an offer is writable, a kernel that writes to its tensor ends this process's use of CUDA.
    The tensors stay readable if the owner dies. The owner may be this process.

    Raises:
        PausedMemoryError: The owner has paused a tag.
        MemorySaverError: The owner or its GPU is out of reach, or a tensor has been deleted.
    """
    dtypes = [getattr(torch, offer["dtype"]) for offer in wanted]
    sending.install()
    storages = holder.open_storages([offer["storage"] for offer in wanted])
    return [
        torch.empty(0, dtype=dtype, device=storage.device).set_(
            storage, offer["offset"], offer["shape"], offer["stride"]
        )
        for offer, dtype, storage in zip(wanted, dtypes, storages, strict=True)
    ]
