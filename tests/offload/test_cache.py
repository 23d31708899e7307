"""torch's cache comes back with a trainer that is taking steps."""

import threading
import time
from unittest import mock

import pytest
import torch

from tests.offload.test_guard import held_up
from tests.offload.training import with_known_state
from tests.support import GiB, MiB, holds, settle
from tms_integrations import offload
from tms_integrations._native import transfers
from tms_integrations._offload import state_of
from tms_integrations._offload.cache import StepCache
from tms_integrations.errors import BackupError, OutOfMemoryError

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


def test_the_cache_does_not_go_into_a_region_that_is_open(saver, trained, new_tag):
    other = new_tag()
    with saver.region(other):
        trained.resume()
        assert saver.stats()[other].size_bytes == 0
    assert activations() == 0


@pytest.mark.parametrize("lost", ["", ".optimizer"])
@pytest.mark.parametrize("error", [BackupError, OutOfMemoryError])
def test_a_part_that_cannot_come_back_leaves_both_paused(saver, tag, trained, lost, error):
    real = transfers.resume

    def resume(tags, *args):
        if list(tags) == [tag + lost]:
            raise error("gremlin")
        time.sleep(0.1)  # so that the other part is still on its way at the failure
        real(tags, *args)

    with mock.patch.object(transfers, "resume", resume), pytest.raises(error, match="gremlin"):
        state_of(trained).resume(late=not lost)
    state_of(trained).wait()
    assert {saver.stats()[one].state for one in state_of(trained).tags} == {"paused"}


def test_a_pause_after_ctrl_c_waits_for_the_model_that_is_on_its_way(saver, tag, trained):
    interrupted = mock.patch.object(StepCache, "refilled", side_effect=KeyboardInterrupt)
    with held_up("resume") as go:
        with interrupted, pytest.raises(KeyboardInterrupt):
            trained.resume()
        threading.Timer(0.1, go.set).start()
        trained.pause()
    figures = saver.stats()[tag]
    assert (figures.state, figures.resumes, figures.pauses) == ("paused", 1, 2)
