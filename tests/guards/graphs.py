"""Graphs made of copies, which both a GPU and the fake driver carry out."""

import inspect

import torch

VALUES = torch.arange(256.0)


def here(offset=0):
    """The "file:line" of the caller, or of a line near it."""
    frame = inspect.currentframe().f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno + offset}"


def capture_copies(saver, tag, sources, **options):
    """Returns a graph that clones each source, and the clones."""
    graph = torch.cuda.CUDAGraph()
    with saver.cuda_graph(graph, tag=tag, **options):
        clones = [source.to("cuda", non_blocking=True, copy=True) for source in sources]
    return graph, clones


def assert_gpu_still_works(saver, tag):
    source = VALUES.cuda()
    graph, (clone,) = capture_copies(saver, tag, [source])
    source.copy_(-VALUES)
    graph.replay()
    assert torch.equal(clone.cpu(), -VALUES)
