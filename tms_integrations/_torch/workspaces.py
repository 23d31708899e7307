"""cuBLAS's workspaces, which torch makes at a thread's first matmul. Checked on 2.11 and 2.14.

A workspace is cut from whichever cached segment is free at that moment. In the middle of a training
step that may be a segment of gigabytes, which can then never be freed.
"""

import contextlib

import torch

from tms_integrations._torch import allocator, modes

_SMALLEST_WORKSPACE = 128 * 1024


def make_for_backward() -> None:
    """Make the workspaces of this thread and of autograd's, on the current device."""

    def multiply(square: torch.Tensor) -> None:
        torch.addmm(square[0], square, square @ square)  # a bias leads to cuBLASLt

    with (
        contextlib.suppress(torch.OutOfMemoryError),  # then they are made later, as usual
        modes.no_dispatch_modes(),
        modes.no_torch_function(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        square = torch.zeros(16, 16, device="cuda", requires_grad=True)
        multiply(square.detach())
        square.register_hook(multiply)
        (square * 2).sum().backward()


def free_unless_captured() -> bool:
    """Free all workspaces, if no CUDA graph can be using one. Returns whether it did.

    A graph is never captured on the default stream, and each stream's workspace lies in a segment
    of that stream.
    """
    if any(
        segment["stream"] and segment["active_size"] >= _SMALLEST_WORKSPACE
        for segment in allocator.segments()
    ):
        return False
    allocator.clear_cublas_workspaces()
    return True
