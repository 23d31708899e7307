"""Puts hooks around torch's functions for pools and for sharing. Checked on torch 2.11 and 2.14.

Each hook is called with the original function, and then with that function's arguments.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from tms_integrations._torch.compiler import never_compiled

Hook = Callable[..., Any]

_originals: dict[str, Any] = {}


def unpatched(name: str) -> Any:
    """A function of torch._C as it was before any hook."""
    return _originals.get(name) or getattr(torch._C, name)


def _wrap(owner: Any, name: str, hook: Hook) -> None:
    original = getattr(owner, name)

    @never_compiled
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    if owner is torch._C:
        _originals[name] = original
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)
    if getattr(torch.cuda.memory, name, None) is original:  # it imports some of them by name
        setattr(torch.cuda.memory, name, wrapper)


def around_empty_cache(hook: Hook) -> None:
    _wrap(torch._C, "_cuda_emptyCache", hook)
    _wrap(torch._C, "_accelerator_emptyCache", hook)


def around_pool_use(begin: Hook, end: Hook, release: Hook) -> None:
    """All get a device and a pool's id. `torch.cuda.use_mem_pool` goes through them."""
    for scope in ("", "CurrentThread", "CurrentStream"):
        _wrap(torch._C, f"_cuda_beginAllocate{scope}ToPool", begin)
    _wrap(torch._C, "_cuda_endAllocateToPool", end)
    _wrap(torch._C, "_cuda_releasePool", release)


def around_captures(begin: Hook, end: Hook, register_generator: Hook) -> None:
    """Each gets the graph, and then the arguments of its method."""
    graph = torch.cuda.CUDAGraph
    _wrap(graph, "capture_begin", begin)
    # On 2.14, capture_end has two halves that can be called one by one.
    _wrap(graph, "capture_end_pre" if hasattr(graph, "capture_end_pre") else "capture_end", end)
    _wrap(graph, "register_generator_state", register_generator)


def after_capture_blocks(call: Callable[[], None]) -> None:
    """`call` follows each `torch.cuda.graph` block, and all hooks around its capture."""

    def leave(original: Hook, *args: Any) -> None:
        original(*args)
        call()

    _wrap(torch.cuda.graph, "__exit__", leave)


def around_cuda_sharing(send: Hook, receive: Hook, receive_again: Hook) -> None:
    """`send` gets a storage, and `receive` what that returned. See `ipc.share_result`.

    `receive_again` gets a counter's handle and offset, if the receiver has the storage already.
    """
    _wrap(torch.UntypedStorage, "_share_cuda_", send)
    _wrap(torch.UntypedStorage, "_new_shared_cuda", receive)
    _wrap(torch.UntypedStorage, "_release_ipc_counter_cuda", receive_again)


def around_cpu_sharing(hook: Hook) -> None:
    """It gets the storage that is about to be moved to shared memory."""
    _wrap(torch.UntypedStorage, "_share_fd_cpu_", hook)
    _wrap(torch.UntypedStorage, "_share_filename_cpu_", hook)
