"""Run a torch call on the CPU, and make its result look as it would on the GPU."""

from collections.abc import Callable
from typing import Any

import torch

from tms_integrations._deferred.places import Group, Place, cpu_storage, place_of, places
from tms_integrations._deferred.rules import (
    name_of,
    refuse_mixed_devices,
    refuse_packed,
    tensor_arguments,
)
from tms_integrations._torch import modes
from tms_integrations._torch.tensors import tensors_in

_CPU = torch.device("cpu")
_CONVERSIONS = frozenset(["to", "cuda", "cpu", "type", "type_as"])
_ANSWERS: dict[str, Callable[[torch.Tensor, Place], object]] = {
    "device.__get__": lambda tensor, place: place.device,
    "is_cuda.__get__": lambda tensor, place: True,
    "is_cpu.__get__": lambda tensor, place: False,
    "get_device": lambda tensor, place: place.device.index,
}


def emulate(group: Group | None, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make the call. What it places on a GPU joins `group`, or else its inputs' group."""
    name = name_of(func)
    if func is torch.device or name == "_parse_to":
        # torch asks the driver which kind of device a bare number means.
        if args and type(args[0]) is int:
            args = (f"cuda:{args[0]}", *args[1:])
        kwargs = {key: _named(value) if key == "device" else value for key, value in kwargs.items()}
        return func(*args, **kwargs)

    tensors = tensor_arguments(args, kwargs)
    source = next(filter(None, map(place_of, tensors)), None)
    if source is None:
        return func(*args, **kwargs) if group is None else _place(group, None, func, args, kwargs)

    # Our own questions to the tensors, and the call itself, must not come back here.
    with modes.no_subclass_torch_function():
        if name in _ANSWERS:
            return _ANSWERS[name](args[0], source)
        if name == "type" and len(args) == 1 and not kwargs:
            return func(*args).replace("torch.", "torch.cuda.")
        refuse_packed(func, tensors)
        if name == "__repr__" or (name == "__format__" and (args[0].dim() or source.slot)):
            return _describe(args[0], source)
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(
                f"can't convert {source.device} device type tensor to numpy. Use Tensor.cpu() to "
                "copy the tensor to host memory first."
            )
        if name not in _CONVERSIONS:
            refuse_mixed_devices(name, args, tensors)
        return _place(group or source.group, source, func, args, kwargs)


def _place(group: Group, source: Place | None, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = name_of(func)
    if name in _CONVERSIONS and args and isinstance(args[0], torch.Tensor):
        return _convert(group, func, args, kwargs)

    asked = kwargs.get("device")
    if asked is None:
        asked = modes.default_device_for(func)
    if asked is not None:
        device = resolve_device(asked)
        if device.type == "cuda":
            kwargs = {**kwargs, "device": _CPU}
        elif source is None or device != _CPU:
            return func(*args, **kwargs)
        return _put_on_device(func(*args, **kwargs), group, device, tensor_arguments(args, kwargs))

    result = func(*args, **kwargs)
    if source is not None:
        if name == "new_tensor":  # the result follows `self`, not the data
            source = place_of(args[0])
        known = [cpu_storage(tensor) for tensor in tensor_arguments(args, kwargs)]
        for storage in map(cpu_storage, tensors_in(result)):
            if source and storage is not None and not any(storage is each for each in known):
                places.setdefault(storage, Place(group, source.device))
    return result


def _convert(group: Group, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Handle `to`, `cuda`, `cpu`, `type` and `type_as`."""
    tensor = args[0]
    place = place_of(tensor)
    asked, options = _parse_conversion(name_of(func), *args[1:], **kwargs)
    if asked is None and place is None:
        return func(*args, **kwargs)
    device = place.device if asked is None and place is not None else resolve_device(asked)
    really_on_gpu = tensor.is_cuda
    if really_on_gpu or (device.type != "cuda" and (place is None or device != _CPU)):
        return func(*args, **kwargs)
    return _put_on_device(tensor.to(_CPU, **options), group, device, [tensor])


def _parse_conversion(name: str, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """Return the device that was asked for, or None, and the other options in `to`'s terms."""
    options = {"memory_format": kwargs["memory_format"]} if kwargs.get("memory_format") else {}
    first = args[0] if args else None
    if name == "cpu":
        return _CPU, options
    if name == "cuda":
        asked = kwargs.get("device", first)
        if asked is not None and resolve_device(asked).type != "cuda":
            raise RuntimeError("Invalid device, must be cuda device")
        return "cuda" if asked is None else asked, options
    if name == "type":
        kind = kwargs.get("dtype", first)
        if kind is None or isinstance(kind, torch.dtype):
            return None, {"dtype": kind}
        if isinstance(kind, str):
            module, _, attribute = kind.rpartition(".")
            kind = getattr(torch.cuda if module == "torch.cuda" else torch, attribute)
        if kind is torch.Tensor:
            return _CPU, {"dtype": torch.get_default_dtype()}
        return "cuda" if kind.is_cuda else _CPU, {"dtype": kind.dtype}

    other = kwargs.get("other", kwargs.get("tensor", first))
    dtype: torch.dtype | None
    if isinstance(other, torch.Tensor):
        place = place_of(other)
        asked, dtype = other.device if place is None else place.device, other.dtype
    else:
        asked = kwargs.get("device", None if isinstance(first, torch.dtype) else first)
        dtype = kwargs.get("dtype", next((a for a in args if isinstance(a, torch.dtype)), None))
    flags = [arg for arg in args if isinstance(arg, bool)]  # non_blocking, then copy
    return asked, {**options, "dtype": dtype, "copy": kwargs.get("copy", flags[1:] == [True])}


def _put_on_device(
    result: Any, group: Group, device: torch.device, inputs: list[torch.Tensor]
) -> Any:
    """Put a result on the device that was named. A change of device is always a copy."""
    if not isinstance(result, torch.Tensor):
        return result
    storage = cpu_storage(result)
    if storage is None:
        if device == _CPU:
            return result
        raise TypeError(
            f"deferred() holds dense tensors only, not this {type(result).__name__} with layout "
            f"{result.layout} and dtype {result.dtype}: put it on the GPU after move()"
        )
    place = places.get(storage)
    if device == (_CPU if place is None else place.device):
        return result
    borrowed = not storage.resizable()  # from NumPy, a buffer or a file
    if borrowed or any(storage is cpu_storage(tensor) for tensor in inputs):
        result = result.clone()
    if device != _CPU:
        places[result.untyped_storage()] = Place(group, device)
    return result


def _named(device: Any) -> Any:
    return f"cuda:{device}" if type(device) is int else device


def resolve_device(device: Any) -> torch.device:
    resolved = torch.device(_named(device))
    if resolved.type == "cuda" and resolved.index is None:
        index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        return torch.device("cuda", index)
    return _CPU if resolved.type == "cpu" else resolved


def _describe(tensor: torch.Tensor, place: Place) -> str:
    if place.slot is not None:
        text = f"tensor(<packed>, size={tuple(tensor.shape)}, dtype={tensor.dtype})"
    else:
        text = repr(tensor.detach().as_subclass(torch.Tensor))
    grad = ", requires_grad=True" if tensor.requires_grad else ""
    return f"{text[:-1]}, device='{place.device}'{grad})"
