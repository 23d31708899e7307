"""The calls of SGLang's --enable-symm-mem: it swaps the graph's pool for its own in mid-capture."""

import torch
from torch.cuda.memory import _cuda_beginAllocateCurrentThreadToPool, _cuda_endAllocateToPool
from torch_memory_saver import torch_memory_saver as saver

from tests.compat.probes import MIB, frees, same
from tests.support import noise

data = noise(64 * MIB, 0)
source, shared, symmetric = data.cuda(), torch.cuda.graph_pool_handle(), torch.cuda.MemPool()
graphs, outputs = [torch.cuda.CUDAGraph() for _ in range(2)], []
for graph in graphs:
    with saver.cuda_graph(graph, pool=shared, tag="cuda_graph", enable_cpu_backup=True):
        before = source.clone()
        torch._C._cuda_endAllocateToPool(0, shared)
        _cuda_beginAllocateCurrentThreadToPool(0, symmetric.id)
        reduced = before.clone()
        _cuda_endAllocateToPool(0, symmetric.id)
        torch._C._cuda_releasePool(0, symmetric.id)
        torch._C._cuda_beginAllocateCurrentThreadToPool(0, shared)
        outputs.append(reduced.clone())
        del before, reduced

# Both outputs, the shared scratch, and `reduced`, whose cudaMalloc the hook has seen.
with frees(4 * 64):
    saver.pause("cuda_graph")
saver.resume("cuda_graph")
for graph, output in zip(graphs, outputs, strict=True):
    graph.replay()
    assert same(output, data)
