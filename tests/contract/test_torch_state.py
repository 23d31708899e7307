"""torch's own state stays out of tags, and its features work in a region as they do outside."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import MiB, holds, is_mapped, noise, real_gpu, region, settle
from tms_integrations import MemorySaverError

pytestmark = pytest.mark.cuda


def block(mebibytes):
    return torch.empty(mebibytes * MiB, dtype=torch.uint8, device="cuda")


def on_a_new_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


@pytest.mark.parametrize("run", [lambda work: work(), on_a_new_thread], ids=["here", "thread"])
def test_entering_a_region_pins_no_dead_block(saver, tag, run):
    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            block(400)
            with region(saver, tag, "cuda"):
                pass

    settle()
    before = saver.stats().untagged_bytes
    run(work)
    saver.pause(tag)
    assert saver.stats().untagged_bytes <= before


def test_the_workspaces_of_a_stream_that_first_multiplies_in_a_region_stay_outside(saver, tag):
    x, stream = torch.ones(64, 64).bfloat16().cuda(), torch.cuda.Stream(priority=-1)
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    with region(saver, tag, "cuda"), torch.cuda.stream(stream):
        torch.addmm(x[0], x, x), x @ x
        mine = block(1)
    assert torch.cuda.memory_allocated() - before > 2 * MiB, "no workspace was made"
    saver.pause(tag)
    assert saver.stats()[tag].size_bytes <= 2 * MiB and not is_mapped(mine)
    if real_gpu():
        with torch.cuda.stream(stream):
            assert (x @ x).float().sum().item() == 64**3


@pytest.mark.parametrize("ours", [True, False], ids=["cuda_graph", "torch.cuda.graph"])
def test_a_captures_random_state_stays_out_of_the_region_around_it(saver, new_tag, ours):
    tag, graph, generator = new_tag(), torch.cuda.CUDAGraph(), torch.Generator("cuda")
    settle()
    with region(saver, tag, "cuda"):
        graph.register_generator_state(generator)
        with saver.cuda_graph(graph, tag=new_tag()) if ours else torch.cuda.graph(graph):
            values = torch.rand(8, device="cuda") + torch.rand(
                8, device="cuda", generator=generator
            )
    saver.pause(tag)
    assert saver.stats()[tag].size_bytes == 0
    graph.replay()
    if real_gpu():
        first = values.clone()
        graph.replay()
        assert not torch.equal(values, first)


@pytest.mark.gpu
def test_cudnns_dropout_state_stays_out_of_a_region(saver, tag):
    lstm, x = torch.nn.LSTM(8, 8, 2, dropout=0.5).cuda(), torch.ones(3, 1, 8, device="cuda")
    with region(saver, tag, "cuda"), torch.no_grad():
        lstm(x)
    saver.pause(tag)
    assert saver.stats()[tag].size_bytes == 0
    assert lstm(x)[0].isfinite().all()


def test_what_a_backward_pass_allocates_belongs_to_the_region(saver, tag):
    weight = torch.ones(1024).cuda().requires_grad_()
    with region(saver, tag, "cuda"):
        (weight * 2).sum().backward()
    threads = []
    other = weight * 2
    other.register_hook(lambda _: threads.append(threading.get_ident()))
    saver.pause(tag)
    assert not is_mapped(weight.grad)
    saver.resume(tag)
    other.sum().backward()
    assert threads != [threading.get_ident()], "outside a region, autograd has its threads again"


def test_a_region_inside_a_capture_keeps_what_the_graph_needs(saver, tag):
    data, graph = noise(40 * MiB), torch.cuda.CUDAGraph()
    source = data.cuda()
    with region(saver, tag, "cuda"):
        pass
    with torch.cuda.graph(graph):
        with region(saver, tag, "cuda"):
            scratch = source.clone()
        output = scratch.clone()
        del scratch
    saver.pause(tag)
    assert is_mapped(output)
    saver.resume(tag)
    graph.replay()
    assert holds(output, data)


def test_a_region_is_refused_if_torch_does_not_cache(saver, tag, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    with pytest.raises(MemorySaverError, match="Unset PYTORCH_NO_CUDA"), region(saver, tag, "cuda"):
        pass


def test_a_capture_that_fails_strands_nothing(run_python):
    run_python("""
        from tests.support import *
        from tms_integrations import torch_memory_saver as saver

        stream, tensor = torch.cuda.current_stream(), place(saver, "a", "cuda", noise(1000))
        for capture in torch.cuda.graph, saver.cuda_graph:
            failed = False
            try:
                with capture(torch.cuda.CUDAGraph()):
                    torch.empty(200 * MiB, dtype=torch.uint8, device="cuda")
                    torch.cuda.synchronize()
            except RuntimeError:
                failed = True
            assert failed and (capture is torch.cuda.graph or torch.cuda.current_stream() == stream)
            torch.cuda.set_stream(stream)
            torch.empty(200 * MiB, dtype=torch.uint8, device="cuda")
        gc.collect()
        saver.pause()
        assert saver.stats()["cuda_graph"].size_bytes == 0, saver.stats()
        assert saver.stats().untagged_bytes < 100 * MiB, saver.stats()
        saver.resume()
        assert holds(tensor, noise(1000))
    """)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_regions_work_in_compiled_code(saver, tag, backend):
    @torch.compile(backend=backend)
    def make(seed):
        doubled = seed * 2
        with saver.region(tag, enable_cpu_backup=True):
            tagged = seed.repeat(4) + 1
            torch.cuda.empty_cache()
            with saver.disable():
                ordinary = seed + 2
        return tagged, ordinary, doubled, seed * 3

    results = [make(torch.ones(1024).cuda()) for _ in range(3)]
    saver.pause(tag)
    assert [list(map(is_mapped, result)) for result in results] == [[False, True, True, True]] * 3
    saver.resume(tag)
    assert not real_gpu() or results[-1][0].sum() == 2 * 4096
