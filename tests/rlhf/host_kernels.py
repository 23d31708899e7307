"""Gives torch's GPU operations their results over the fake driver, where kernels do nothing.

The fake's device memory is host memory, so the CPU's kernels can work on it where it lies.
"""

import contextlib

import torch
from torch.utils import _pytree

from tests import fake_cuda
from tms_integrations._torch.modes import DispatchMode

_NO_KERNEL = {"empty", "empty_like", "empty_strided", "is_pinned", "record_stream", "set_"}
_NO_KERNEL |= {"_unsafe_view", "new_empty", "new_empty_strided", "resize_"}


def host_kernels():
    """A context manager for this thread and its backward passes. On a real GPU it does nothing."""
    return _HostKernels() if fake_cuda.active() else contextlib.nullcontext()


class _HostKernels(DispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        leaves, structure = _pytree.tree_flatten((args, kwargs or {}))
        devices = [one.device for one in leaves if isinstance(one, torch.Tensor) and one.is_cuda]
        target = (kwargs or {}).get("device") or next(iter(devices), torch.device("cpu"))
        on_gpu = devices or target.type == "cuda"
        if not on_gpu or func.is_view or func.overloadpacket.__name__ in _NO_KERNEL:
            return func(*args, **kwargs or {})
        torch.cuda.synchronize()
        aliases = [on_host(one) for one in leaves]
        originals = {id(alias): one for alias, one in zip(aliases, leaves, strict=True)}
        args, kwargs = _pytree.tree_unflatten(aliases, structure)

        def placed(result):
            if id(result) in originals or target.type != "cuda":
                return originals.get(id(result), result)
            made = torch.empty_like(result, device=target)
            on_host(made).copy_(result)
            return made

        return _pytree.tree_map_only(torch.Tensor, placed, func(*args, **kwargs))


def on_host(value):
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    storage = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    return alias.set_(memory, value.storage_offset(), value.shape, value.stride())
