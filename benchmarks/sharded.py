"""What torch leaves on the GPU while an FSDP2 trainer is paused: python -m benchmarks.sharded

Two ranks share the first GPU and the 1.24B fp32 AdamW trainer, and take two steps.
"""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks.training import Trainer
from tests.offload import ranks
from tms_integrations import offload, torch_memory_saver


def shard(model: torch.nn.Module) -> None:
    mesh, policy = init_device_mesh("cuda", (2,)), MixedPrecisionPolicy(torch.bfloat16)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)


def in_each_rank(_device: str, _folder: str) -> None:
    trainer = Trainer(16, 1, shard)
    handle = offload(trainer.model, trainer.optimizer)
    for _ in range(2):
        handle.resume()
        trainer.step()
        handle.pause()
        stats = torch_memory_saver.stats()
        paused = sum(tag.size_bytes for tag in stats.values())
        left = f"{stats.untagged_bytes / 2**20:.0f} MiB are left on the GPU"
        print(f"rank {torch.distributed.get_rank()}: {paused / 1e9:.2f} GB are paused, and {left}")


if __name__ == "__main__":
    ranks.run(in_each_rank, "cuda")
