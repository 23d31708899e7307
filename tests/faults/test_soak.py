"""A long life: changing weights, a captured graph, and a neighbour that takes the freed memory."""

import random

import pytest
import torch

from tests.support import (
    GiB,
    MiB,
    allocate,
    holds,
    host_bytes,
    noise,
    open_files,
    place,
    real_gpu,
    settle,
    used_bytes,
    weights,
)
from tms_integrations import OutOfMemoryError

pytestmark = [pytest.mark.cuda, pytest.mark.exclusive]


def test_a_thousand_cycles_lose_no_bit_and_leak_nothing(saver, new_tag, neighbour):
    cycles, size, cache_size = (
        (1000, 128 * MiB, GiB // 2) if real_gpu() else (40, 12 * MiB, 64 * MiB)
    )
    same = torch.equal if real_gpu() else holds
    tags = state, cache, graphs = new_tag(), new_tag(), new_tag()
    choices, piece = random.Random(0), size // 8
    versions = [make(2 * piece).cuda() for make in (weights, weights, weights, noise)]
    versions.append(torch.zeros(2 * piece, dtype=torch.uint8).cuda())
    expected = weights(size).cuda()
    tensor = place(saver, state, "cuda", expected)
    scratch = allocate(saver, cache, "cuda", cache_size, keep="none")
    graph = torch.cuda.CUDAGraph()
    with saver.cuda_graph(graph, tag=graphs):
        scratch[-size:].copy_(tensor)
        output = scratch[-size:].clone()

    def change():
        start, length = choices.randrange(0, size - piece, 2), choices.randrange(1, piece)
        source = choices.choice(versions)[choices.randrange(0, piece, 2) :][:length]
        for target in tensor, expected:
            target[start : start + length].copy_(source)

    def resources():
        """The backup is counted apart, since its size follows the weights."""
        held = saver.stats()[state].host_bytes
        return used_bytes("cuda"), host_bytes() - held, len(open_files()), held

    settle()
    neighbour.fill(leave=cache_size // 2)
    refusals, samples = 0, []
    for cycle in range(cycles):
        change()
        for tag in tags:
            saver.pause(tag)
        took = choices.random() < 0.3 and neighbour.take(choices.randrange(MiB, cache_size * 2))
        for tag in choices.sample(tags, 3):
            try:
                saver.resume(tag)
            except OutOfMemoryError:
                assert took
                refusals, took = refusals + 1, False
                neighbour.drop(last=1)
                saver.resume(tag)
        if took:
            neighbour.drop(last=1)
        graph.replay()
        assert same(tensor, expected) and same(output, expected), f"cycle {cycle}"
        if (cycle + 1) % (cycles // 10) == 0:
            settle()
            samples.append(resources())
    gpu, host, files, backup = zip(*samples, strict=True)
    print(f"{cycles} cycles, {refusals} refused resumes; from the first tenth to the last:")
    print(f"GPU {gpu[-1] - gpu[0]:+} bytes, host {host[-1] - host[0]:+} bytes, {set(files)} files")
    assert refusals > 0 and len(set(files)) == 1 and max(backup) <= size
    assert max(gpu) - min(gpu) <= 4 * MiB and max(host) - min(host) <= 16 * MiB
