"""What torch allows a CUDA tensor, restated for tensors that only claim to be one."""

from typing import Any

import torch

from tms_integrations._deferred.places import place_of
from tms_integrations._torch.tensors import tensors_in
from tms_integrations.errors import PausedMemoryError

_INDEXING = frozenset(["__getitem__", "__setitem__", "index_put", "index_put_"])

# Operations that torch lets take tensors of different devices.
_ACROSS_DEVICES = frozenset(
    [
        "copy_",
        "_foreach_copy_",
        "module_load",
        "data.__set__",
        "new_tensor",
        "tensor",
        "as_tensor",
        "asarray",
        "view_as",
        "expand_as",
        "reshape_as",
        "resize_as_",
        "is_same_size",
        "is_set_to",
        "result_type",
        "_has_compatible_shallow_copy_type",
        "tensor_split",
        "ctc_loss",
        "backward",
        "grad",
    ]
)

# Operations that work while the contents are on disk. Reading any property works too.
_WHILE_PACKED = frozenset(
    [
        "size",
        "dim",
        "ndimension",
        "numel",
        "nelement",
        "stride",
        "storage_offset",
        "element_size",
        "is_contiguous",
        "is_floating_point",
        "is_complex",
        "is_signed",
        "is_conj",
        "is_neg",
        "is_inference",
        "is_pinned",
        "is_shared",
        "get_device",
        "detach",
        "requires_grad_",
        "requires_grad.__set__",
        "grad.__set__",
        "data.__set__",
        "register_hook",
        "_has_compatible_shallow_copy_type",
        "__len__",
        "__hash__",
        "__dir__",
        "__repr__",
        "__format__",
    ]
)


def name_of(func: Any) -> str:
    """Return "add" for a function or method, and "device.__get__" for a property's getter."""
    name: str = getattr(func, "__name__", repr(func))
    if name in ("__get__", "__set__", "__delete__"):
        owner = getattr(func.__self__, "fget", func.__self__)
        return f"{owner.__name__}.{name}"
    return name


def tensor_arguments(args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a call operates on. Those in a dict, such as deepcopy's memo, are not."""
    return tensors_in(([arg for arg in args if not isinstance(arg, dict)], kwargs))


def refuse_packed(func: Any, tensors: list[torch.Tensor]) -> None:
    name = name_of(func)
    if name in _WHILE_PACKED or name.endswith(".__get__"):
        return
    for tensor in tensors:
        place = place_of(tensor)
        if place is not None and place.slot is not None:
            raise PausedMemoryError(
                f"{torch.overrides.resolve_name(func) or name} cannot use a packed tensor (size "
                f"{tuple(tensor.shape)}, {tensor.nbytes} bytes): its contents are on disk. "
                "Call move() on the object that deferred() gave you first."
            )


def refuse_mixed_devices(name: str, args: Any, tensors: list[torch.Tensor]) -> None:
    if name in _ACROSS_DEVICES:
        return
    if name in _INDEXING:
        _refuse_foreign_indices(args[0], tensors_in(args[1]))
        if name == "__getitem__" or not any(index.dim() for index in tensors_in(args[1])):
            return  # assigning to a slice is a copy, which may cross devices
        tensors = [args[0], *tensors_in(args[2:3])]
    in_place = name.endswith("_") and not name.endswith("__")
    devices = [
        _device_of(tensor)
        for tensor in tensors
        # A CPU tensor without dimensions counts as a number, unless it is to be written.
        if tensor.dim() or place_of(tensor) or (in_place and tensor is tensors[0])
    ]
    for device in devices:
        if device != devices[0]:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{devices[0]} and {device}! (in {name}, on a deferred tensor)"
            )


def _refuse_foreign_indices(indexed: torch.Tensor, indices: list[torch.Tensor]) -> None:
    device = _device_of(indexed)
    for index in indices:
        if index.dim() and _device_of(index) not in (device, torch.device("cpu")):
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor "
                f"({device})"
            )


def _device_of(tensor: torch.Tensor) -> torch.device:
    place = place_of(tensor)
    return tensor.device if place is None else place.device
