"""`cuda_graph(..., check_input_liveness=True)`."""

import gc
import weakref

import pytest
import torch

from tests.guards.graphs import VALUES, assert_gpu_still_works, capture_copies, here
from tms_integrations import MemorySaverError, PausedMemoryError

pytestmark = pytest.mark.cuda


@pytest.fixture
def capture(saver, tag, new_tag):
    yield lambda *sources: capture_copies(saver, tag, sources, check_input_liveness=True)
    assert_gpu_still_works(saver, new_tag())


def test_live_inputs_replay(capture):
    source = VALUES.cuda()
    graph, (clone,) = capture(source)
    source.copy_(VALUES * 2)
    graph.replay()
    assert torch.equal(clone.cpu(), VALUES * 2)


def test_a_graph_that_waits_for_the_collector_dies_before_the_capture(saver, tag):
    source, graph = VALUES.cuda(), torch.cuda.CUDAGraph()
    cycle = [capture_copies(saver, tag, [source])[0]]
    cycle.append(cycle)
    old = weakref.ref(cycle[0])
    gc.collect()  # which makes it an old object, that only a full collection finds
    del cycle
    with saver.cuda_graph(graph, tag=tag, check_input_liveness=True):
        clone = source.clone()
        assert old() is None
    graph.replay()
    assert torch.equal(clone.cpu(), VALUES)


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_freed_input_is_reported_with_its_history(saver, tag, new_tag, grad_mode):
    source, kept, graph = VALUES.cuda(), VALUES.cuda(), torch.cuda.CUDAGraph()
    address = source.data_ptr()
    with grad_mode(), saver.cuda_graph(graph, tag=tag, check_input_liveness=True):
        kept.copy_(source)
        used = here(-1)
        source.clone()
    del source
    freed = here(-1)
    with pytest.raises(MemorySaverError) as caught:
        graph.replay()
    replayed = here(-1)

    assert not isinstance(caught.value, PausedMemoryError)
    assert str(caught.value).splitlines()[:5] == [
        "cannot replay the CUDA graph: 1 of its 2 inputs is gone (1 freed)",
        f"  {address:#x} (1024 bytes)",
        f"    first used by aten.copy_.default at {used}",
        f"    freed at {freed}",
        f"The replay was called at {replayed}.",
    ]
    assert_gpu_still_works(saver, new_tag())


def test_input_is_not_held_and_a_new_tensor_at_its_address_does_not_count(capture):
    source = VALUES.cuda()
    graph, _ = capture(source)
    reference, address, allocated = (
        weakref.ref(source),
        source.data_ptr(),
        torch.cuda.memory_allocated(),
    )
    del source
    assert reference() is None
    assert torch.cuda.memory_allocated() <= allocated - 1024
    successors = [VALUES.cuda()]
    while successors[-1].data_ptr() != address:
        assert len(successors) < 10_000
        successors.append(VALUES.cuda())
    with pytest.raises(MemorySaverError, match="1 freed"):
        graph.replay()


def test_surviving_view_keeps_the_input_alive(capture):
    source = VALUES.cuda()
    graph, (clone,) = capture(source[:128])
    view = source.detach()[200:]
    del source
    graph.replay()
    assert torch.equal(clone.cpu(), VALUES[:128])
    del view
    with pytest.raises(MemorySaverError, match="1 freed"):
        graph.replay()


@pytest.mark.parametrize(
    "resize", [lambda t: t.resize_(1 << 20), lambda t: t.untyped_storage().resize_(0)]
)
def test_input_moved_by_a_resize_is_reported(capture, resize):
    source = VALUES.cuda()
    graph, _ = capture(source)
    resize(source)
    with pytest.raises(MemorySaverError, match=r"(?s)1 moved.*resized to"):
        graph.replay()


def test_resize_within_the_storage_is_harmless(capture):
    source = VALUES.cuda()
    graph, (clone,) = capture(source)
    source.resize_(3)
    graph.replay()
    assert torch.equal(clone.cpu(), VALUES)


def test_parameter_whose_data_was_replaced_is_reported(capture):
    parameter = torch.nn.Parameter(VALUES.cuda(), requires_grad=False)
    graph, _ = capture(parameter)
    parameter.data = VALUES.cuda()
    with pytest.raises(MemorySaverError, match="1 freed"):
        graph.replay()


def test_paused_input_is_reported_until_it_is_resumed(saver, new_tag, capture):
    weights = new_tag()
    with saver.region(tag=weights, enable_cpu_backup=True):
        source = VALUES.cuda()
    graph, (clone,) = capture(source)
    saver.pause(weights)
    site = here(-1)
    with pytest.raises(PausedMemoryError) as caught:
        graph.replay()
    assert f"paused with tag '{weights}' at {site}" in str(caught.value)
    saver.resume(weights)
    graph.replay()
    assert torch.equal(clone.cpu(), VALUES)


def test_freed_pinned_input_is_reported(capture):
    source = VALUES.pin_memory()
    graph, (clone,) = capture(source)
    graph.replay()
    assert torch.equal(clone.cpu(), VALUES)
    del source
    with pytest.raises(MemorySaverError, match="1 freed"):
        graph.replay()


def test_all_faults_are_counted_and_five_are_listed(capture):
    sources = [VALUES.cuda() for _ in range(9)]
    addresses = [f"{source.data_ptr():#x}" for source in sources]
    graph, _ = capture(*sources)
    sources[7].resize_(1 << 20)
    del sources[:7]
    with pytest.raises(MemorySaverError, match=r"8 of its 9 .*7 freed, 1 moved") as caught:
        graph.replay()
    assert [address in str(caught.value) for address in addresses] == [True] * 5 + [False] * 4
    assert "and 3 more" in str(caught.value)


def test_outputs_scalars_and_shape_donors_are_not_inputs(saver, tag):
    source, result, graph = VALUES.cuda(), torch.zeros(256).cuda(), torch.cuda.CUDAGraph()
    donor, scalar = VALUES.cuda(), torch.tensor(2.0)
    with saver.cuda_graph(graph, tag=tag, check_input_liveness=True):
        middle = torch.empty_like(donor).copy_(source)
        result.copy_(middle.view_as(donor))
        output = middle * scalar
    del donor, scalar, middle, output
    graph.replay()
    assert torch.equal(result.cpu(), VALUES)


def test_output_of_an_earlier_graph_counts_only_from_another_pool(saver, tag):
    source, pool = VALUES.cuda(), torch.cuda.graph_pool_handle()
    first, outputs = capture_copies(saver, tag, [source], pool=pool)
    same, (clone,) = capture_copies(saver, tag, outputs, pool=pool, check_input_liveness=True)
    other, _ = capture_copies(saver, tag, outputs, check_input_liveness=True)
    outputs.clear()
    first.replay()
    same.replay()
    assert torch.equal(clone.cpu(), VALUES)
    with pytest.raises(MemorySaverError, match="1 freed"):
        other.replay()


@pytest.mark.gpu
def test_training_step_replays_and_reports_a_replaced_weight(saver, tag, new_tag):
    def build():
        torch.manual_seed(0)
        layers = torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1)
        return torch.nn.Sequential(*layers).cuda()

    model, reference, batch = build(), build(), torch.randn(8, 32, device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        reference(batch).sum().backward()
    with saver.cuda_graph(graph, stream=stream, tag=tag, check_input_liveness=True):
        model(batch).sum().backward()
    graph.replay()
    torch.testing.assert_close(model[0].weight.grad, reference[0].weight.grad)

    model[2].weight.data = torch.zeros(1, 32, device="cuda")
    with pytest.raises(MemorySaverError, match=r"(?s)1 freed.*aten.addmm"):
        graph.replay()
    assert_gpu_still_works(saver, new_tag())
