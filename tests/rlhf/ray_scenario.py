"""Runs examples/ray_fsdp2.py with real engines: python -m tests.rlhf.ray_scenario ENGINE FOLDER."""

import contextlib
import functools
import os
import sys
import tempfile
import time

import psutil

from tests.engines import launch, rigging
from tests.rlhf import gpus, local_ray


def start_engine(engine, path, folder, home):
    import colocated_rl

    os.environ["HOME"] = home  # Its compiled kernels are cached there.
    if engine == "sglang":
        os.environ.update(launch.sglang_environment(tempfile.mkdtemp(dir=folder)))
        args = launch.SGLANG_ARGS | {"max_running_requests": 64, "enable_weights_cpu_backup": False}
    else:
        os.environ.update(launch.vllm_environment())
        args = launch.VLLM_ARGS | {"max_num_seqs": 64}
    return colocated_rl.start_engine(engine, path, args)


def share_one_gpu(example):
    class Trainer(example.Trainer):
        def __init__(self, *args):
            rigging.own_nccl_host()
            super().__init__(*args)

    example.Trainer = Trainer


def main(engine, folder):
    home, count, start = os.path.expanduser("~"), 1 if gpus.only_one() else 2, time.monotonic()
    rewards, gaps, started = [], [], []
    try:
        with local_ray.running(num_gpus=count):
            import ray_fsdp2 as example

            if count == 1:
                share_one_gpu(example)
            path = example.task.write_random_model(f"{folder}/model")
            make = functools.partial(start_engine, engine, path, folder, home)
            for reward, gap in example.train(make, path, 15, 1e-4, count / 2, transport="ipc"):
                seconds = time.monotonic() - start
                print(f"[{seconds:.0f} s] reward {reward:.3f}  logprob gap {gap:.4f}", flush=True)
                rewards.append(reward)
                gaps.append(gap)
                started = psutil.Process().children(recursive=True)
    finally:
        for process in started:  # An engine's workers may outlive their actor.
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    assert rewards[-1] > 2 * rewards[0] and max(gaps) < 0.03
    print("all scenarios passed", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
