"""Two ranks of a trainer over gloo, each on a GPU of the fake driver, for test_sharded.py.

Rank 0 drives a double whose two ranks claim those GPUs. python -m tests.rlhf.sharded_trainer FOLDER
"""

import contextlib
import os
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from tests import fake_cuda
from tests.rlhf import doubles
from tests.rlhf.doubles import assert_holds, make_weights
from tms_integrations import PausedMemoryError, offload
from tms_integrations import torch_memory_saver as saver
from tms_integrations._torch.distributed import default_store
from tms_integrations._torch.read_only import make_read_only
from tms_integrations.rlhf import Rollout, RolloutError, _sharding
from tms_integrations.rlhf._transports import buffers


class Checks:
    def __init__(self, rank, folder):
        self.rank, self.folder = rank, folder
        self.mesh = init_device_mesh("cpu", (2,))
        self.gpus = [buffers.gpu_uuid(torch.device("cuda", index)) for index in (0, 1)]

    def connect(self, kind=doubles.SGLang, gpus=(1, 0), **options):
        """Rank 1 has an engine too, but nothing reaches it."""
        self.engine = kind({}, ranks=2)
        self.engine.gpus = [self.gpus[index] for index in gpus]
        if self.rank:
            return Rollout(None)
        return Rollout(doubles.Server(self.engine).url, **{"bucket_size": 8192} | options)

    def shards(self, seed):
        whole = make_weights(seed).items()
        return {name: distribute_tensor(tensor, self.mesh, [Shard(0)]) for name, tensor in whole}

    def expect_a_step_to_work(self, rollout):
        with rollout.step(self.shards(9)):
            pass
        if not self.rank:
            assert_holds(self.engine, make_weights(9))
            assert self.engine.admitting and not self.engine.broken

    def fails(self, rank, error, text):
        """That rank gets its own error, and the other is told of it."""
        if self.rank == rank:
            return pytest.raises(error, match=text)
        return pytest.raises(RolloutError, match=f"(?s)rank {rank} of the trainer failed.*{text}")

    def check_each_engine_rank_is_fed_from_its_own_gpu(self):
        forms = dict, lambda weights: lambda: iter(weights.items())
        for kind, form in zip((doubles.SGLang, doubles.Vllm), forms, strict=True):
            rollout, seen = self.connect(kind, dtype=torch.bfloat16), []
            load = self.engine.load

            def noting(pairs, load=load, seen=seen):
                seen += [int(tensor.cpu()) for name, tensor in pairs if name == "feeder"]
                load(pairs)

            self.engine.load = noting
            with rollout.step(form(self.shards(1) | {"feeder": torch.tensor(self.rank)})):
                pass
            if not self.rank:
                assert seen == [1, 0] and len(self.engine.buckets) == 4
                del self.engine.weights["feeder"]
                assert_holds(self.engine, {k: v.bfloat16() for k, v in make_weights(1).items()})
        assert fake_cuda.driver().counter("contexts") == 1
        assert torch.cuda.memory_reserved() == 0

    def check_no_rank_shares_its_gpu_with_a_whole_engine(self):
        rollout, shards, log = self.connect(), self.shards(2), self.folder / "log"
        state = torch.ones(8)
        trainer = offload(state)
        trainer.pause()

        def note(event, delay=0.0):
            time.sleep(delay)
            with log.open("a") as file:
                print(event, file=file)

        def noting(method, event, delay=0.0):
            real = getattr(trainer._state, method)
            call = lambda **options: (real(**options), note(event, delay))  # noqa: E731
            return mock.patch.object(trainer._state, method, call if self.rank else real)

        self.engine.after[self.engine.release_route] = lambda: note("released", 0.1)
        self.engine.before["continue_generation"] = lambda: note("serving")
        with (
            noting("resume", "resumed"),
            noting("pause", "paused", 0.1),
            rollout.step(shards, trainer=trainer),
        ):
            pass
        assert log.read_text().split() == ["released", "resumed", "paused", "serving"]

    def check_a_block_that_raises_on_one_rank(self):
        rollout = self.connect()
        with self.fails(1, ZeroDivisionError, "by zero"), rollout.step(self.shards(3)):
            assert 1 / (1 - self.rank)
        self.expect_a_step_to_work(rollout)

    def check_a_source_that_breaks_on_one_rank(self):
        def source(shards):
            for index, pair in enumerate(shards.items()):
                if self.rank and index == 4:
                    raise OSError("no such shard")
                yield pair

        rollout = self.connect()
        with self.fails(1, OSError, "no such shard"):
            rollout.update_weights(source(self.shards(4)))
        assert self.rank or not self.engine.admitting
        self.expect_a_step_to_work(rollout)

    def check_a_shard_that_one_rank_cannot_read(self):
        rollout, shards = self.connect(), self.shards(5)
        with saver.region("lost", device="cpu"):
            shards["layer4.weight"] = shards["layer4.weight"].clone()
        if self.rank:
            saver.pause("lost")
        with self.fails(1, PausedMemoryError, "without a backup"):
            rollout.update_weights(shards)
        assert self.engine.admitting
        self.expect_a_step_to_work(rollout)

    def check_a_feeder_that_has_no_room_for_its_bucket(self):
        rollout = self.connect()
        self.expect_a_step_to_work(rollout)
        full = mock.Mock(side_effect=torch.OutOfMemoryError("the GPU is full"))
        with (
            mock.patch.object(buffers, "Buffer", full if self.rank else buffers.Buffer),
            self.fails(1, torch.OutOfMemoryError, "the GPU is full"),
        ):
            rollout.update_weights(self.shards(6))
        self.expect_a_step_to_work(rollout)

    def check_an_engines_failure_reaches_every_rank(self):
        rollout = self.connect()
        for route in (self.engine.release_route, self.engine.load_route):
            self.engine.fail(route)
            with self.fails(0, RolloutError, "gremlin"), rollout.step(self.shards(7)):
                assert route == self.engine.load_route
        self.expect_a_step_to_work(rollout)
        assert torch.cuda.memory_reserved() == 0

    def check_ranks_that_push_different_tensors_are_told(self):
        rollout = self.connect()
        with self.fails(1, ValueError, "the same tensors"):
            rollout.update_weights(self.shards(8) | {"extra": torch.ones(1 + self.rank)})
        assert self.engine.admitting

    def check_a_rank_that_does_not_come_is_waited_for_only_so_long(self):
        rollout, shards, store = self.connect(timeout=0.3), self.shards(1), default_store()
        patience = store.timeout
        if self.rank:
            dist.barrier()
        store.set_timeout(timedelta(seconds=0.01))
        with pytest.raises(RolloutError, match="every rank of the mesh"), rollout.step(shards):
            pytest.fail("the block ran")
        store.set_timeout(patience)
        if not self.rank:
            dist.barrier()
        assert self.engine.admitting

    def check_steps_leave_nothing_in_the_store(self):
        rollout, counts = self.connect(), []
        for _ in range(3):
            self.expect_a_step_to_work(rollout)
            dist.barrier()
            counts.append(default_store().num_keys())
            dist.barrier()
        assert counts[1] == counts[2]

    def check_rank_0_pushes_an_unsharded_model_by_itself(self):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        if not self.rank:
            rollout = self.connect()
            with rollout.step(model):
                pass
            rollout.update_weights(model.module.named_parameters())
            assert_holds(self.engine, model.module.state_dict())

    def check_ddp_does_not_write_to_shared_weights(self):
        model = torch.nn.Linear(4, 4)
        (
            torch.nn.init.constant_(model.weight, self.rank),
            torch.nn.init.constant_(model.bias, self.rank),
        )
        make_read_only(model.weight)
        torch.nn.parallel.DistributedDataParallel(model)(torch.ones(4)).sum().backward()
        assert (model.weight == self.rank).all() and not model.bias.any()

    def start_again(self, name):
        dist.destroy_process_group()
        start_group(self.rank, self.folder / name)
        self.mesh = init_device_mesh("cpu", (2,))
        _sharding._DRIVER_WAITS = _sharding._OTHERS_WAIT = 0.05
        return self.connect(gpus=(0, 0))

    def check_one_rank_may_step_while_the_other_only_pushes(self):
        for stepping in (0, 1):
            rollout = self.start_again(f"rank {stepping} steps")
            for seed in range(3):
                shards = self.shards(seed)
                with rollout.step(shards) if self.rank == stepping else contextlib.nullcontext():
                    dist.barrier()
                if self.rank != stepping:
                    rollout.update_weights(shards)
                if not self.rank:
                    assert_holds(self.engine, make_weights(seed))

    def check_a_rank_that_is_late_for_the_first_step_counts_from_the_second(self):
        rollout, shards = self.start_again("late"), self.shards(1)
        if self.rank:
            dist.barrier()
        with rollout.step(shards):
            if not self.rank:
                dist.barrier()
        self.check_a_block_that_raises_on_one_rank()


CHECKS = [name for name in vars(Checks) if name.startswith("check_")]


def start_group(rank, file):
    store = dist.FileStore(str(file), 2)
    store.set_timeout(timedelta(seconds=60))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=store.timeout)


def run_rank(rank, folder):
    start_group(rank, folder / "store")
    torch.cuda.set_device(rank)
    checks = Checks(rank, folder)
    for name in CHECKS:
        getattr(checks, name)()
        dist.barrier()
        print(f"{name} passed on rank {rank}", flush=True)


if __name__ == "__main__":
    child = os.fork()
    try:
        run_rank(int(child == 0), Path(sys.argv[1]))
    except BaseException:
        traceback.print_exc()
    os._exit(0)
