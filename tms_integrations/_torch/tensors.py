"""Finding tensors and their storages. Checked on torch 2.11 and 2.14."""

from collections.abc import Iterator

import torch
from torch.utils import _pytree

_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))  # Every module has them, and none is a tensor.


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors in nested lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):  # the usual case, for which pytree is slow
        return [value]
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def own_attributes(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """A module's own parameters, buffers and plain tensor attributes. A tie is listed twice."""
    return [
        (name, value)
        for table in (module._parameters, module._buffers, vars(module))
        for name, value in table.items()
        if name not in _MODULE_FIELDS and isinstance(value, torch.Tensor)
    ]


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def take_parameter_flag(tensor: torch.Tensor) -> bool:
    """Remove and return the flag that `nn.Parameter(t)` sets if it does not know the class of t."""
    return bool(vars(tensor).pop("_is_param", False))


def forbid_access(storage: torch.UntypedStorage, message: str) -> None:
    """From now on, whatever asks for the storage's address raises a RuntimeError."""
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


def storage_at(address: int, nbytes: int, device: torch.device) -> torch.UntypedStorage:
    """A storage on memory that torch does not own, and so neither frees nor resizes."""
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)  # type: ignore[return-value]


def own_storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The tensor's storage, or None if it is sparse, a wrapper of other tensors, or detoured."""
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wrapper or not torch._C._has_storage(tensor):
        return None
    storage = tensor.untyped_storage()
    return None if hasattr(storage, "_tms_unreadable") else storage  # see holders.Detour


def storages_in(value: object) -> Iterator[torch.UntypedStorage]:
    """The storages of the non-empty tensors in `value`, those inside wrappers included."""
    for tensor in tensors_in(value):
        with torch._C.DisableTorchFunction():
            found = _storages_of(tensor)
        yield from found


def _storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    if tensor.is_meta or tensor.numel() == 0:
        return []
    if hasattr(tensor, "__tensor_flatten__"):  # a wrapper, such as DTensor
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif tensor.layout == torch.sparse_coo:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    else:
        return [] if (storage := own_storage(tensor)) is None else [storage]
    return list(storages_in(parts))
