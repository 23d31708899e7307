"""torch's function modes and dispatch modes. Checked on torch 2.11 and 2.14."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import overrides
from torch.utils import _device, _python_dispatch

DispatchMode = _python_dispatch.TorchDispatchMode
function_modes = overrides._get_current_function_mode_stack
# Context managers. Inside, the named kind of override is not called.
no_dispatch_modes = _python_dispatch._disable_current_modes
no_torch_function = torch._C.DisableTorchFunction
no_subclass_torch_function = torch._C.DisableTorchFunctionSubclass


def default_device_for(function: Callable[..., Any]) -> torch.device | None:
    """The device that `with torch.device(...)` gives a call of `function`, if there is one.

    torch.get_default_device() cannot be used for this, because it starts CUDA.
    """
    if function not in _device._device_constructors():
        return None
    devices = (mode.device for mode in function_modes() if isinstance(mode, _device.DeviceContext))
    return next(devices, None)


def set_lowest_modes(add: Collection[Any], remove: Collection[Any]) -> None:
    """Take modes off this thread's stacks, and put others under all that remain.

    A `with` block that is open now will pop the top mode when it ends, so a mode that is to stay
    has to go underneath. Only torch's default-device mode must be lower still.
    """
    popped = [overrides._pop_mode() for _ in function_modes()]
    for _ in _python_dispatch._get_current_dispatch_mode_stack():
        popped.append(_python_dispatch._pop_mode())
    modes = [*add, *(mode for mode in reversed(popped) if mode not in remove)]
    for mode in sorted(modes, key=lambda mode: not isinstance(mode, _device.DeviceContext)):
        (_python_dispatch if isinstance(mode, DispatchMode) else overrides)._push_mode(mode)


def is_operator(function: object) -> bool:
    """False for what else a dispatch mode is given, such as torch.cond."""
    return isinstance(function, torch._ops.OpOverload)


def schema_of(operator: Any) -> torch.FunctionSchema:
    schema: torch.FunctionSchema = operator._schema
    return schema


def run_in_parts(mode: DispatchMode, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator. If it is made of other operators, `mode` sees each of those."""
    if not operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return operator(*args, **kwargs)
    _python_dispatch._push_mode(mode)
    try:
        return operator.decompose(*args, **kwargs)
    finally:
        _python_dispatch._pop_mode()
