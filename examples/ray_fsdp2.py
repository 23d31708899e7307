"""The task of colocated_rl.py on two GPUs under Ray, with an FSDP2 trainer and two replicas.

    python examples/ray_fsdp2.py --engine sglang
    python examples/ray_fsdp2.py --engine vllm --model random    # needs no download

Each bundle of a placement group is one GPU, and holds one rank of the trainer and one replica.
Rank 0 drives both replicas, but each replica gets its weights from the rank on its own GPU.
"""

import functools
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import colocated_rl as task
import ray
import torch
import torch.distributed as dist
import transformers
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tms_integrations import offload
from tms_integrations.rlhf import Completion, EngineActor, Rollout

RANKS = 2


class Trainer:
    """One rank. Ray shows it only the GPU of its bundle."""

    def __init__(self, rank: int, device: str) -> None:
        self.rank, self.device = rank, device

    def listen(self) -> tuple[str, int]:
        """Rank 0 opens the store at which the ranks meet."""
        listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        address = listener.getsockname()
        self.store = dist.TCPStore(*address, is_master=True, master_listen_fd=listener.detach())
        return address

    def load(self, address: tuple[str, int], path: str, lr: float) -> None:
        backend = "nccl" if self.device == "cuda" else "gloo"
        store = dist.TCPStore(*address)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=RANKS)
        mesh = init_device_mesh(self.device, (RANKS,))

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        self.prompts = [self.tokenizer.encode(text) for text in task.PROMPTS]
        self.model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=lr)
        self.trainer = offload(self.model, self.optimizer)
        self.trainer.pause()  # so that the engine finds the GPU empty

    def connect(self, engines: list[Any], **options: Any) -> None:
        self.rollout = Rollout(engines if self.rank == 0 else None, dtype=torch.bfloat16, **options)

    def generate(self) -> list[list[Completion]]:
        """Each prompt's samples."""
        sampling = {"max_new_tokens": task.NEW_TOKENS, "temperature": 1, "ignore_eos": True}
        samples = self.rollout.generate(self.prompts, n=task.SAMPLES, **sampling)
        return [samples[i : i + task.SAMPLES] for i in range(0, len(samples), task.SAMPLES)]

    def step(self, samples: list[list[Completion]]) -> list[tuple[float, float]]:
        """All ranks make the step, and each learns from its share of the prompts."""
        share = list(zip(self.prompts, samples, strict=True))[self.rank :: RANKS]
        with self.rollout.step(self.model, trainer=self.trainer):
            results = [task.backward(self.model, self.tokenizer, *pair) for pair in share]
            self.optimizer.step()
            self.optimizer.zero_grad()
        return results


def train(
    start_engine: Callable[[], Any],
    path: str,
    steps: int,
    lr: float,
    gpus_per_bundle: float = 1,
    **options: Any,
) -> Iterator[tuple[float, float]]:
    """Yields each step's mean reward, and how far the engines' log-probabilities were from ours."""
    group = placement_group([{"CPU": 1, "GPU": gpus_per_bundle}] * RANKS)

    def start(kind: type, bundle: int, *args: Any) -> Any:
        # Ray's shares are only bookkeeping. The two actors of a bundle use the whole GPU in turn.
        place = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle)
        share = {"num_cpus": 0.5, "num_gpus": gpus_per_bundle / 2}
        return ray.remote(kind).options(scheduling_strategy=place, **share).remote(*args)

    try:
        ray.get(group.ready())
        device = "cuda" if gpus_per_bundle else "cpu"
        ranks = [start(Trainer, rank, rank, device) for rank in range(RANKS)]
        address = ray.get(ranks[0].listen.remote())
        ray.get([rank.load.remote(address, path, lr) for rank in ranks])
        engines = [start(EngineActor, bundle, start_engine) for bundle in range(RANKS)]
        ray.get([rank.connect.remote(engines, **options) for rank in ranks])

        for _ in range(steps):
            samples = ranks[0].generate.remote()
            results = ray.get([rank.step.remote(samples) for rank in ranks])
            reward, gap = torch.tensor(results).mean((0, 1)).tolist()
            yield reward, gap
    finally:
        remove_placement_group(group)  # This ends its actors.


def main() -> None:
    parser = task.make_parser(__doc__)
    args = parser.parse_args()

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init()
    if ray.cluster_resources().get("GPU", 0) < RANKS:
        parser.error(f"this example needs {RANKS} GPUs")
    with tempfile.TemporaryDirectory() as folder:
        path = task.write_random_model(folder) if args.model == "random" else args.model
        start_engine = functools.partial(task.start_engine, args.engine, path, args.engine_args)
        for step, (reward, gap) in enumerate(train(start_engine, path, args.steps, args.lr), 1):
            print(f"step {step:2}  reward {reward:.3f}  logprob gap {gap:.4f}", flush=True)


if __name__ == "__main__":
    main()
