"""The core's resume beside a training step."""

import itertools

import pytest
import torch

from tests.support import MiB, holds, noise, place, weights, zeros
from tms_integrations import _memory
from tms_integrations._offload.state import _in_background

pytestmark = pytest.mark.cuda
EXTENT = 64 * MiB


def resume_in_background(tag):
    _memory.resume_async([tag], options=_in_background()).result(60)


def test_every_kind_of_chunk_arrives_over_several_rounds(saver, tag):
    wide = torch.randn(MiB, generator=torch.Generator().manual_seed(0)).view(torch.uint8)
    kinds = [weights(4 * MiB), wide, noise(4 * MiB), zeros(4 * MiB)]
    # Each tensor has an extent of its own, so these need more rounds than one.
    data = [torch.cat([kinds[n % 4], kinds[n % 3]]).roll(4 * n) for n in range(11)]
    data = [torch.cat([one, zeros(EXTENT - len(one))]) for one in data]
    tensors = [place(saver, tag, "cuda", one) for one in data]
    saver.pause(tag)
    resume_in_background(tag)
    assert all(map(holds, tensors, data))


@pytest.mark.fake
def test_it_maps_before_it_copies_and_unpacks_several_extents_at_once(saver, tag, fake):
    data = torch.cat([weights(2 * MiB), zeros(EXTENT - 2 * MiB)])
    _tensors = [place(saver, tag, "cuda", data) for _ in range(9)]
    saver.pause(tag)
    with fake.recording() as calls:
        resume_in_background(tag)
    first_copy = next(index for index, name in enumerate(calls) if "HtoD" in name)
    assert "cuMemMap" not in calls[first_copy:]
    work = (name for name in calls if "HtoD" in name or name == "cuLaunchKernel")
    launches = [len([*run]) for name, run in itertools.groupby(work) if name == "cuLaunchKernel"]
    assert sum(launches) == 9 and max(launches) == 4
