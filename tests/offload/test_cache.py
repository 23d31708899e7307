"""torch's cache comes back with a trainer that is taking steps."""

import pytest
import torch

from tests.offload.training import with_known_state
from tests.support import GiB, MiB, holds, settle
from tms_integrations import offload
from tms_integrations._offload import state_of

pytestmark = pytest.mark.cuda


def activations():
    """Returns how many new segments they needed."""
    before = torch.cuda.memory_stats()["segment.all.allocated"]
    _held = [torch.empty(size * MiB, dtype=torch.uint8, device="cuda") for size in (24, 24, 60)]
    return torch.cuda.memory_stats()["segment.all.allocated"] - before


@pytest.fixture
def trained(tag):
    _, optimizer, state, data = with_known_state("cuda")
    trainer = offload(optimizer, tag=tag)
    settle()
    assert activations() == 3
    optimizer.step()
    trainer.pause()
    yield trainer
    trainer.resume()
    assert holds(state, data)


def test_the_next_step_finds_its_segments_and_a_pause_frees_them_again(trained):
    paused = torch.cuda.memory_reserved()
    trained.resume()
    assert activations() == 0
    trained.pause()
    assert torch.cuda.memory_reserved() == paused
    trained.resume()  # There was no step since the last one.
    assert activations() == 3


def test_a_model_that_comes_back_alone_brings_no_cache(trained):
    state_of(trained).resume(optimizer=False)
    assert activations() == 3


@pytest.mark.exclusive
def test_a_gpu_with_little_room_gets_no_cache(trained, neighbour):
    neighbour.fill(leave=GiB)
    trained.resume()
    assert activations() == 3
