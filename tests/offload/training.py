"""A small model with ties and buffers, and the loops that people train it with."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import is_mapped, noise

WIDTH, TOKENS = 32, 50


class Model(nn.Module):
    def __init__(self, recompute=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Tanh()) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, TOKENS, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.rand(WIDTH))
        self.recompute = recompute

    def forward(self, tokens):
        hidden = self.embedding(tokens) + self.shift
        for layer in self.layers:
            hidden = (
                checkpoint(layer, hidden, use_reentrant=False) if self.recompute else layer(hidden)
            )
        return self.head(hidden)


def backward(model, seed):
    tokens = torch.randperm(TOKENS, generator=torch.Generator().manual_seed(seed))[:16]
    tokens = tokens.to(next(model.parameters()).device)
    loss = nn.functional.cross_entropy(model(tokens), tokens.roll(1))
    loss.backward()
    return loss.item()


def clear_after(model, optimizer, seed):
    loss = backward(model, seed)
    optimizer.step()
    optimizer.zero_grad()
    return loss


def clear_before(model, optimizer, seed):
    optimizer.zero_grad()
    loss = backward(model, seed)
    optimizer.step()
    return loss


def fill_with_zeros(model, optimizer, seed):
    optimizer.zero_grad(set_to_none=False)
    loss = backward(model, seed)
    optimizer.step()
    return loss


def never_clear(model, optimizer, seed):
    loss = backward(model, seed)
    optimizer.step()
    return loss


def accumulate(model, optimizer, seed):
    """Every other pause comes between two backward passes."""
    if seed % 2 == 0:
        optimizer.zero_grad()
    loss = backward(model, seed)
    if seed % 2:
        optimizer.step()
    return loss


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor)


def state_tensors(optimizer):
    """The optimizer's state, without the step counters that torch keeps on the CPU."""
    return [one for state in optimizer.state.values() for one in state.values() if one.dim()]


def train(model, optimizer, trainer=None, loop=clear_after, seeds=range(6)):
    """Returns the losses. With a trainer, pauses after each step and checks that all has left."""
    losses = []
    for seed in seeds:
        losses.append(loop(model, optimizer, seed))
        if trainer:
            trainer.pause()
            gradients = [one.grad for one in model.parameters() if one.grad is not None]
            held = [*model.parameters(), *model.buffers(), *gradients, *state_tensors(optimizer)]
            assert not any(is_mapped(local(one)) for one in held)
            trainer.resume()
    return losses


def with_known_state(device, nbytes=1 << 20):
    """A parameter, an optimizer, its state tensor and that tensor's values. Needs no kernels."""
    parameter = nn.Parameter(noise(nbytes, 1).view(torch.float32).to(device, copy=True))
    optimizer = torch.optim.SGD([parameter], momentum=0.9)
    data = noise(nbytes, 2).view(torch.float32)
    state = optimizer.state[parameter]["momentum_buffer"] = data.to(device, copy=True)
    return parameter, optimizer, state, data
