"""One step of a two-rank FSDP2 trainer, after which each of its tensors is upside down.

python -m tests.rlhf.fsdp_trainer RANK URL MODEL FOLDER, with the server's key on standard input.
"""

import os
import sys
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.engines import rigging
from tests.rlhf import gpus
from tms_integrations import offload
from tms_integrations.rlhf import Rollout
from tms_integrations.rlhf._transports.buffers import Buffer


def main(rank, url, path, folder):
    if gpus.only_one():
        rigging.own_nccl_host()
    torch.cuda.set_device(0 if gpus.only_one() else rank)
    store = dist.FileStore(f"{folder}/trainer-store", 2)
    store.set_timeout(timedelta(seconds=60))
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2, timeout=store.timeout)
    mesh = init_device_mesh("cuda", (2,))
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    trainer = offload(model, optimizer)
    trainer.pause()

    options = {"api_key": input() or None, "bucket_size": "16MiB", "transport": "ipc"}
    rollout = Rollout(None if rank else url, timeout=60, **options)
    checkpoint = load_file(f"{path}/model.safetensors")
    with (
        mock.patch.object(Buffer, "lend", autospec=True, side_effect=Buffer.lend) as lend,
        rollout.step(model, trainer=trainer),
    ):
        tokens = torch.arange(8, device="cuda")[None]
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                parameter.to_local().copy_(checkpoint[name].flip(0).chunk(2)[rank])
    print(f"rank {rank} lent {lend.call_count} buckets\n{rollout.last_step}", flush=True)
    assert lend.call_count > 2
    assert len(gpus.contexts([os.getpid()])) <= 1
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
