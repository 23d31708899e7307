"""Several engines at once, and several ranks of a trainer."""

import threading

import pytest
import torch

from tests.rlhf.doubles import SGLang, Vllm, assert_holds, make_weights
from tms_integrations.rlhf import Rollout, RolloutError


@pytest.fixture
def engines(serve, cpu_ipc):
    return [serve(kind(make_weights(0))) for kind in (SGLang, Vllm, SGLang)]


@pytest.fixture
def rollout(engines):
    return Rollout([engine.url for engine in engines], bucket_size=8192)


def test_replicas_are_driven_at_the_same_time(engines, rollout):
    together = threading.Barrier(len(engines), timeout=20)
    for engine in engines:
        for route in ("release", "load", "generate"):
            engine.before[getattr(engine, f"{route}_route")] = together.wait
    with rollout.step(iter(make_weights(1).items())):
        pass
    for engine in engines:
        assert_holds(engine, make_weights(1))
    completions = rollout.generate(torch.arange(7)[:, None], max_new_tokens=1)
    assert [completion.token_ids for completion in completions] == [[i + 1] for i in range(7)]


def test_one_replica_fails_and_the_others_serve_the_new_weights(engines, rollout):
    engines[1].fail("update_weights", on_call=2)
    with (
        pytest.raises(RolloutError, match="1 of 3 replicas") as caught,
        rollout.step(make_weights(1)),
    ):
        pass
    assert list(caught.value.failures) == [1]
    assert f"replica 1 ({engines[1].url}) is not serving" in str(caught.value)
    assert [state.serving for state in caught.value.states] == [True, False, True]
    assert [engine.admitting for engine in engines] == [True, False, True]
    assert_holds(engines[2], make_weights(1))
    assert len(rollout.generate([[1]] * 5, max_new_tokens=1)) == 5

    with rollout.step(make_weights(2)):
        pass
    for engine in engines:
        assert engine.admitting
        assert_holds(engine, make_weights(2))


def test_the_trainer_does_not_run_while_a_replica_holds_the_gpu(engines, rollout):
    engines[0].close()
    with pytest.raises(RolloutError, match="cannot be reached"), rollout.step(make_weights(1)):
        pytest.fail("the block ran")


def test_sharded_weights_are_gathered_by_all_ranks_and_pushed_by_one(run_python, tmp_path):
    run_python(
        f"""
        import torch, torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor
        from tests.rlhf.doubles import Server, SGLang, assert_holds, make_weights
        from tms_integrations import torch_memory_saver as saver
        from tms_integrations.rlhf import Rollout

        def work(rank):
            dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
            mesh, engine = init_device_mesh("cpu", (2,)), SGLang({{}})
            url = Server(engine).url if rank == 0 else None
            rollout = Rollout(url, transport="disk", checkpoint_dir="{tmp_path}")
            for seed, paused in enumerate([False, True]):
                whole = make_weights(seed, shape=(7, 5))
                shards = {{k: distribute_tensor(v, mesh, [Shard(0)]) for k, v in whole.items()}}
                with saver.region(f"trainer{{seed}}", enable_cpu_backup=True, device="cpu"):
                    shards = {{k: torch.nn.Parameter(v.clone()) for k, v in shards.items()}}
                with rollout.step(shards):
                    if paused:
                        saver.pause(f"trainer{{seed}}")
                if rank == 0:
                    assert_holds(engine, whole)
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
        """,
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
