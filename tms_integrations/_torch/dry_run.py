"""Runs code that loads weights, and notes its copies in place of making them.

Checked on torch 2.11 and 2.14.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tms_integrations._torch import modes
from tms_integrations._torch.tensors import own_storage, tensors_in

_aten = torch.ops.aten


class Write(NamedTuple):
    place: torch.Tensor
    name: str | None  # of the stand-in whose values are copied as they are, or else None
    part: torch.Tensor | None  # the view of that stand-in


def alias_of(parameter: torch.Tensor) -> torch.Tensor:
    """Another object of the same class, with the same attributes, on the same memory."""
    with modes.no_subclass_torch_function():
        alias: torch.Tensor = torch.Tensor._make_subclass(type(parameter), parameter.detach())
    vars(alias).update(vars(parameter))
    return alias


class DryRun(modes.DispatchMode):
    """Inside, this thread writes no real memory. `stand_ins` are tensors on the meta device."""

    def __init__(self, stand_ins: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.writes: list[Write] = []
        self.computed_on: set[str] = set()  # the stand-ins that were more than viewed and copied
        self._names = {own_storage(tensor): name for name, tensor in stand_ins.items()}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler at the first operation.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten.copy_.default and not args[0].is_meta:
            self.writes.append(Write(args[0], self._name_of(args[1]), args[1]))
            return args[0]
        copies = func in (_aten.clone.default, _aten._to_copy.default) and self._name_of(args[0])
        if copies and kwargs.get("dtype") in (None, args[0].dtype):
            return _aten.alias.default(args[0])
        if not func.is_view:
            self.computed_on.update(filter(None, map(self._name_of, tensors_in((args, kwargs)))))
        schema = modes.schema_of(func)
        given = dict(zip((one.name for one in schema.arguments), args, strict=False)) | kwargs
        outputs = [one.name for one in schema.arguments if one.is_write]
        written = tensors_in([given.get(name) for name in outputs])
        if all(tensor.is_meta for tensor in written):
            return func(*args, **kwargs)
        self.writes += [Write(tensor, None, None) for tensor in written]
        results = tuple(written[: len(schema.returns)])
        return results[0] if len(results) == 1 else results or None

    def _name_of(self, value: object) -> str | None:
        if isinstance(value, torch.Tensor) and value.is_meta:
            return self._names.get(value.untyped_storage())
        return None
