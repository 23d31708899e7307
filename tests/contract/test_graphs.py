"""Captured graphs with pausable memory. They only copy, which also works over the fake driver."""

import os

import pytest
import torch

from tests.support import MiB, allocate, holds, is_mapped, noise, place, region
from tms_integrations import PausedMemoryError

pytestmark = pytest.mark.cuda


def capture_copy(saver, tag, source, **options):
    graph = torch.cuda.CUDAGraph()
    with saver.cuda_graph(graph, tag=tag, **options):
        output = source.clone().clone()
    return graph, output


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_a_graph_replays_after_its_memory_and_its_inputs_were_paused(saver, new_tag, mode):
    inputs, graphs, data = new_tag(), new_tag(), noise(3 * MiB)
    source = place(saver, inputs, "cuda", data)
    graph, output = capture_copy(saver, graphs, source, capture_error_mode=mode)
    for _ in range(2):
        saver.pause(graphs)
        saver.pause(inputs)
        assert not is_mapped(output)
        saver.resume(inputs)
        saver.resume(graphs)
        graph.replay()
        assert holds(output, data)


def test_backup_keeps_what_a_graph_wrote(saver, tag):
    data = noise(3 * MiB)
    source = data.cuda()
    graph, output = capture_copy(saver, tag, source, enable_cpu_backup=True)
    graph.replay()
    saver.pause(tag)
    saver.resume(tag)
    assert holds(output, data)


def test_scratch_that_no_tensor_holds_comes_back_too(saver, tag):
    data, graph = noise(40 * MiB), torch.cuda.CUDAGraph()
    source, output = data.cuda(), torch.empty_like(data, device="cuda")
    with saver.cuda_graph(graph, tag=tag):
        output.copy_(source.clone())
    saver.pause(tag)
    torch.cuda.empty_cache()
    saver.resume(tag)
    assert saver.stats()[tag].device_bytes >= data.nbytes
    graph.replay()
    assert holds(output, data)


@pytest.mark.parametrize("handle", ["torch's", "ours"])
def test_graphs_that_share_a_pool_share_its_memory(saver, tag, handle):
    pool = torch.cuda.graph_pool_handle() if handle == "torch's" else saver.graph_pool(tag)
    data, stream = noise(40 * MiB), torch.cuda.Stream()
    source, output = data.cuda(), torch.empty_like(data, device="cuda")
    graphs = [torch.cuda.CUDAGraph() for _ in range(3)]
    for graph in graphs:
        with saver.cuda_graph(graph, pool=pool, stream=stream, tag=tag):
            output.copy_(source.clone())
    assert data.nbytes <= saver.stats()[tag].device_bytes < 2 * data.nbytes
    saver.pause(tag)
    assert saver.stats()[tag].device_bytes == 0
    saver.resume(tag)
    graphs[-1].replay()
    assert holds(output, data)


@pytest.mark.parametrize("releases", ["never", "inside", "afterwards"])
def test_the_caller_may_end_and_begin_its_pool_in_mid_capture(saver, tag, releases):
    pool, data, graph = torch.cuda.graph_pool_handle(), noise(12 * MiB), torch.cuda.CUDAGraph()
    source, own = data.cuda(), torch.cuda.graph_pool_handle()
    with saver.cuda_graph(graph, pool=pool, tag=tag):
        before = source.clone()
        torch._C._cuda_endAllocateToPool(0, pool)
        torch._C._cuda_beginAllocateCurrentThreadToPool(0, own)
        between = before.clone()
        torch._C._cuda_endAllocateToPool(0, own)
        torch._C._cuda_beginAllocateCurrentThreadToPool(0, pool)
        if releases == "inside":
            torch._C._cuda_releasePool(0, pool)
        after = between.clone()
    if releases == "afterwards":
        torch._C._cuda_releasePool(0, pool)
    saver.pause(tag)
    assert [*map(is_mapped, (before, between, after))] == [False, True, False]
    saver.resume(tag)
    graph.replay()
    assert holds(after, data)
    del graph, before, between, after
    torch._C._cuda_releasePool(0, own)
    torch.cuda.empty_cache()
    assert (saver.stats()[tag].device_bytes == 0) == (releases != "never")


def test_a_graph_may_share_the_pool_of_an_earlier_one(saver, tag):
    data = noise(MiB)
    source = data.cuda()
    first, _ = capture_copy(saver, tag, source)
    second, output = capture_copy(saver, tag, source, pool=first.pool())
    assert second.pool() == first.pool()
    saver.pause(tag)
    assert not is_mapped(output)
    saver.resume(tag)
    second.replay()
    assert holds(output, data)


def test_the_tags_pool_makes_a_plain_capture_pausable(saver, tag):
    data, graph = noise(MiB), torch.cuda.CUDAGraph()
    source = data.cuda()
    assert saver.graph_pool(tag) == saver.graph_pool(tag)
    with torch.cuda.graph(graph, pool=saver.graph_pool(tag)):
        output = source.clone()
    saver.pause(tag)
    assert not is_mapped(output)
    saver.resume(tag)
    graph.replay()
    assert holds(output, data)


def test_a_capture_may_run_inside_a_region_of_its_own_tag(saver, tag):
    data = noise(MiB)
    with region(saver, tag, "cuda"):
        source = data.cuda()
        graph, output = capture_copy(saver, tag, source)
    saver.pause(tag)
    assert not is_mapped(source) and not is_mapped(output)
    saver.resume(tag)
    graph.replay()
    assert holds(output, data)


def test_memory_freed_in_a_graphs_pool_serves_no_other_tag(saver, new_tag):
    graphs, other, data = new_tag(), new_tag(), noise(3 * MiB)
    source = data.cuda()
    graph, output = capture_copy(saver, graphs, source)
    del output
    tagged, untagged = place(saver, other, "cuda", data), data.cuda()
    saver.pause(graphs)
    assert holds(tagged, data) and holds(untagged, data)
    saver.resume(graphs)
    graph.replay()


def test_the_memory_of_a_deleted_graph_does_not_come_back(saver, tag):
    source = torch.empty(40 * MiB, dtype=torch.uint8, device="cuda")
    graph, output = capture_copy(saver, tag, source)
    assert saver.stats()[tag].device_bytes >= output.nbytes
    del graph, output
    saver.pause(tag)
    saver.resume(tag)
    assert saver.stats()[tag].device_bytes == 0


def test_a_paused_tag_refuses_a_capture(saver, tag):
    tensor = allocate(saver, tag, "cuda", 100)
    saver.pause(tag)
    with pytest.raises(PausedMemoryError, match=tag):
        capture_copy(saver, tag, torch.empty(100, device="cuda"))
    assert not torch.cuda.is_current_stream_capturing() and not is_mapped(tensor)


def test_a_capture_whose_block_raises_leaves_the_tag_usable(saver, tag):
    data = noise(MiB)
    source = data.cuda()
    with pytest.raises(KeyError), saver.cuda_graph(torch.cuda.CUDAGraph(), tag=tag):
        source.clone()
        raise KeyError
    graph, output = capture_copy(saver, tag, source)
    saver.pause(tag)
    saver.resume(tag)
    graph.replay()
    assert holds(output, data)


@pytest.mark.parametrize(("given", "expected"), [(None, "0"), ("1", "1")])
def test_nccl_graph_registration_is_off_unless_the_user_chose(run_python, given, expected):
    code = """
        import os
        from tms_integrations import torch_memory_saver as saver

        saver.graph_pool()
        print(os.environ["NCCL_GRAPH_REGISTER"])
    """
    assert run_python(code, {"NCCL_GRAPH_REGISTER": given}).stdout.strip() == expected


def test_nccl_graph_registration_is_off_for_a_plain_graph_too(saver, tag, monkeypatch):
    monkeypatch.delenv("NCCL_GRAPH_REGISTER", raising=False)
    tensor, source = place(saver, tag, "cuda", noise(100)), noise(100).cuda()
    assert "NCCL_GRAPH_REGISTER" not in os.environ
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensor.copy_(source)
    assert os.environ["NCCL_GRAPH_REGISTER"] == "0"


@pytest.mark.gpu
def test_a_captured_training_step_gives_the_losses_of_a_run_that_never_paused(saver, new_tag):
    def train(pausing):
        state, graphs, graph = new_tag(), new_tag(), torch.cuda.CUDAGraph()
        torch.manual_seed(0)
        with region(saver, state, "cuda"):
            layers = torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)
            model, batch = torch.nn.Sequential(*layers).cuda(), torch.randn(64, 512).cuda()

        def step():
            loss = model(batch).square().mean()
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.data.sub_(gradient)
            return loss.detach()

        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        with saver.cuda_graph(graph, stream=stream, tag=graphs):
            loss = step()
        losses = []
        for _ in range(5):
            graph.replay()
            losses.append(loss.item())
            for verb in (saver.pause, saver.resume) if pausing else ():
                verb(state)
                verb(graphs)
        return losses

    expected = train(pausing=False)
    assert train(pausing=True) == expected and expected[-1] < expected[0]
