"""Real CUDA IPC between this process and an engine's double in another."""

import gc
import multiprocessing

import pytest
import torch
from torch.multiprocessing import reductions

from tests.rlhf import doubles
from tests.rlhf.doubles import make_weights
from tms_integrations._engines.client.http import Server, nothing
from tms_integrations.rlhf import Rollout, RolloutError

pytestmark = pytest.mark.cuda


class Remote(doubles.Vllm):
    def configure(self, holds=False, refuses=False):
        self.holds_last_tensor, self.before = holds, {}
        self.buckets.clear()
        if refuses:
            self.fail(self.load_route, on_call=2)

    def contents(self):
        return {name: tensor.tolist() for name, tensor in self.weights.items()}


def serve_until_told(pipe):
    assert not reductions.shared_cache
    pipe.send(doubles.Server(Remote({}, ranks=2)).url)
    pipe.recv()


@pytest.fixture(scope="module")
def remote():
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=serve_until_told, args=(theirs,), daemon=True)
    process.start()
    assert ours.poll(120)
    yield Server(ours.recv(), api_key=None, admin_api_key=None, timeout=60)
    ours.send("stop")
    process.join(30)


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def holds(remote, weights):
    return remote.get("/contents", dict) == {
        name: tensor.tolist() for name, tensor in weights.items()
    }


@pytest.mark.parametrize(("keeps_a_view", "buffers"), [(False, 1), (True, 2)])
def test_buffers_are_reused_only_when_let_go_and_then_freed(remote, keeps_a_view, buffers):
    remote.post("/configure", nothing, {"holds": keeps_a_view})
    weights = make_weights(1 + buffers)
    on_gpu = {name: tensor.cuda() for name, tensor in weights.items()}
    before, allocated = reserved(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    Rollout(remote.url, bucket_size=8192).update_weights(on_gpu)
    assert holds(remote, weights)
    assert torch.cuda.max_memory_allocated() - allocated == buffers * 8192
    assert torch.cuda.memory_reserved() == before


@pytest.mark.parametrize("paused", [False, True])
def test_managed_weights(remote, saver, tag, paused):
    remote.post("/configure", nothing)
    weights = make_weights(5 + paused)
    rollout = Rollout(remote.url, bucket_size=8192)
    with saver.region(tag, enable_cpu_backup=True):
        managed = {name: tensor.cuda() for name, tensor in weights.items()}
        if not paused:
            rollout.update_weights(managed)
    if paused:
        saver.pause(tag)
        rollout.update_weights(managed)
    assert holds(remote, weights)


def test_a_bucket_that_was_never_opened_is_freed_by_the_retry(remote):
    remote.post("/configure", nothing, {"refuses": True})
    rollout, before = Rollout(remote.url, bucket_size=8192), reserved()
    with pytest.raises(RolloutError, match="gremlin"):
        rollout.update_weights(make_weights(8))
    assert reserved() > before
    rollout.update_weights(make_weights(9))
    assert holds(remote, make_weights(9))
    assert torch.cuda.memory_reserved() == before
