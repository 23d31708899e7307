"""Training with a pause after each step gives the very losses of training without."""

import copy
import functools

import pytest
import torch

from tests.offload import training
from tests.offload.training import Model, train
from tms_integrations import PausedMemoryError, offload

OPTIMIZERS = {
    "plain": functools.partial(torch.optim.AdamW, foreach=False),
    "foreach": functools.partial(torch.optim.AdamW, foreach=True),
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9),
}


def build(device, kind="plain", wrap=lambda model: model, **options):
    model = wrap(Model(**options).to(device))
    return model, OPTIMIZERS[kind](model.parameters(), lr=0.01)


def assert_same_losses(tag, make, loop=training.clear_after):
    expected = train(*make(), loop=loop)
    model, optimizer = make()
    assert train(model, optimizer, offload(model, optimizer, tag=tag), loop) == expected
    assert len(set(expected)) == len(expected)
    return model, optimizer


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_each_kind_of_optimizer(tag, computing, kind):
    assert_same_losses(tag, lambda: build(computing, kind))


@pytest.mark.parametrize("loop", ["clear_before", "fill_with_zeros", "never_clear", "accumulate"])
def test_each_way_to_clear_gradients(tag, computing, loop):
    assert_same_losses(tag, lambda: build(computing), getattr(training, loop))


def test_used_gradients_are_dropped_once_the_loop_has_cleared_some(tag, computing):
    model, optimizer = build(computing)
    trainer, kept = offload(model, optimizer, tag=tag), []
    for seed in range(3):
        train(model, optimizer, trainer, training.clear_before, [seed])
        kept.append({one.grad is not None for one in model.parameters()})
    assert kept == [{True}, {False}, {False}]


def test_gradient_checkpointing(tag, computing):
    assert_same_losses(tag, lambda: build(computing, recompute=True))


def test_peft(tag, computing):
    peft = pytest.importorskip("peft")
    wrap = functools.partial(
        peft.get_peft_model, peft_config=peft.LoraConfig(target_modules=r"layers\.\d\.0")
    )
    assert_same_losses(tag, lambda: build(computing, wrap=wrap))


def test_a_compiled_model_is_compiled_once_and_refuses_to_run_while_paused(tag, computing):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    wrap = functools.partial(torch.compile, backend=backend, fullgraph=True)
    model, optimizer = assert_same_losses(tag, lambda: build(computing, wrap=wrap))
    trainer = offload(model, tag=tag)
    trainer.pause()
    with pytest.raises(PausedMemoryError):
        training.backward(model, 0)
    trainer.resume()
    train(model, optimizer)
    assert len(graphs) == 1


def test_a_model_that_is_compiled_later_refuses_to_run_while_paused(tag, computing):
    expected = train(*build(computing))
    model, optimizer = build(computing)
    trainer, compiled = offload(model, optimizer, tag=tag), torch.compile(model, backend="eager")
    losses = train(compiled, optimizer, trainer, seeds=range(3))
    trainer.pause()
    with pytest.raises(PausedMemoryError):
        training.backward(compiled, 0)
    trainer.resume()
    assert losses + train(compiled, optimizer, trainer, seeds=range(3, 6)) == expected


@pytest.mark.gpu
def test_inductor(tag):
    assert_same_losses(tag, lambda: build("cuda", "fused", torch.compile))


def test_offloading_may_start_in_the_middle_and_checkpoints_may_be_loaded(tag, computing):
    expected = train(*build(computing))
    model, optimizer = build(computing)
    losses = train(model, optimizer, seeds=range(2))
    trainer = offload(model, optimizer, tag=tag)
    losses += train(model, optimizer, trainer, seeds=[2])
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer, trainer, seeds=[9])
    model.load_state_dict(saved[0], assign=False)
    optimizer.load_state_dict(saved[1])
    assert losses + train(model, optimizer, trainer, seeds=range(3, 6)) == expected


def test_a_pause_between_forward_and_backward(tag, computing):
    gradients = []
    for pausing in False, True:
        model = Model().to(computing)
        loss = model(torch.arange(8, device=computing)).square().sum()
        if pausing:
            trainer = offload(model, tag=tag)
            trainer.pause()
            trainer.resume()
        loss.backward()
        gradients.append(model.head.weight.grad)
    assert torch.equal(*gradients)
