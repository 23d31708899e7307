"""The check that is always on: a graph is not replayed while its own tag is paused."""

import gc
import weakref

import pytest
import torch

from tests.guards.graphs import VALUES, capture_copies, here
from tms_integrations import PausedMemoryError

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("keep", [False, True])
def test_replay_raises_while_paused_and_works_after(saver, tag, keep):
    source = VALUES.cuda()
    graph, (clone,) = capture_copies(saver, tag, [source], enable_cpu_backup=keep)
    for cycle in range(2):
        saver.pause(tag)
        site = here(-1)
        with pytest.raises(PausedMemoryError) as caught:
            graph.replay()
        assert repr(tag) in str(caught.value)
        assert site in str(caught.value)

        saver.resume(tag)
        source.copy_(VALUES + cycle)
        graph.replay()
        assert torch.equal(clone.cpu(), VALUES + cycle)


def test_another_paused_tag_does_not_stop_a_replay(saver, tag, new_tag):
    source, other = VALUES.cuda(), new_tag()
    graph, (clone,) = capture_copies(saver, tag, [source])
    other_graph, _ = capture_copies(saver, other, [source])
    saver.pause(other)
    graph.replay()
    assert torch.equal(clone.cpu(), VALUES)
    with pytest.raises(PausedMemoryError, match=other):
        other_graph.replay()


def test_graph_captured_again_answers_to_its_new_tag_only(saver, tag, new_tag):
    source, second = VALUES.cuda(), new_tag()
    graph, _ = capture_copies(saver, tag, [source])
    graph.reset()
    with saver.cuda_graph(graph, tag=second):
        clone = source.clone()
    saver.pause(tag)
    graph.replay()
    assert torch.equal(clone.cpu(), VALUES)
    saver.pause(second)
    with pytest.raises(PausedMemoryError, match=second):
        graph.replay()


@pytest.mark.parametrize("check_inputs", [False, True])
def test_check_does_not_keep_the_graph_alive(saver, tag, check_inputs):
    graph, _ = capture_copies(saver, tag, [VALUES.cuda()], check_input_liveness=check_inputs)
    reference = weakref.ref(graph)
    gc.disable()
    try:
        del graph
        assert reference() is None
    finally:
        gc.enable()
