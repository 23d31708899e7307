"""A graph's own memory pauses, and the graph replays afterwards."""

import sys

import torch
from torch_memory_saver import torch_memory_saver as saver

from tests.compat.probes import MIB, frees, same
from tests.support import noise

saver.hook_mode = sys.argv[1]
with saver.region(tag="buffers"):
    source, target = (torch.empty(64 * MIB, dtype=torch.uint8, device="cuda") for _ in range(2))

pool = torch.cuda.graph_pool_handle()
shared = [torch.cuda.CUDAGraph() for _ in range(2)]
for graph in shared:
    with saver.cuda_graph(graph, pool=pool, tag="graph"):
        scratch = torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
        target.copy_(scratch[: 64 * MIB].copy_(source))
        del scratch
untagged = torch.cuda.CUDAGraph()
with saver.cuda_graph(untagged, enable_cpu_backup=True):
    kept = source.clone()
torch.cuda.empty_cache()

for seed, graph in enumerate(shared):
    before, after = noise(64 * MIB, seed), noise(64 * MIB, seed + 10)
    source.copy_(before)
    untagged.replay()
    with frees(256):
        saver.pause("graph")
    with frees(64):
        saver.pause("default")
    saver.pause("buffers")
    saver.resume()
    assert same(kept, before)
    source.copy_(after)
    graph.replay()
    assert same(target, after)
