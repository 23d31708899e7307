"""Random LoRA adapters, and their push to a running engine."""

import json

import torch
from safetensors.torch import save_file

from tms_integrations._engines.client import sources
from tms_integrations._engines.client.protocol import Adapter


def random_lora(seed, shapes, layers=(0, 1), rank=8):
    """peft's tensors. `shapes` has the weight's shape for names such as "self_attn.q_proj".

    Each row of an A picks one input, so the order in which a kernel adds cannot change a bit.
    """
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for layer in layers:
        for name, (rows, columns) in shapes.items():
            stem = f"base_model.model.model.layers.{layer}.{name}"
            picked = torch.randperm(columns, generator=generator)[:rank]
            tensors[f"{stem}.lora_A.weight"] = torch.eye(columns)[picked]
            tensors[f"{stem}.lora_B.weight"] = torch.randn(rows, rank, generator=generator)
    return tensors


def write_adapter(folder, tensors):
    """Writes it as peft does, and returns it as a push that has the folder's name."""
    rank = min(min(tensor.shape) for tensor in tensors.values())
    targets = sorted({name.split(".")[-3] for name in tensors})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, file := folder / "adapter_model.safetensors")
    return Adapter(folder.name, config, sources.in_file(str(file)))


def push(client, adapter):
    """The engine serves again afterwards, also if it refuses the adapter."""
    client.drain(abort=False)
    try:
        client.set_adapter(adapter)
    finally:
        client.commit(0)
        client.serve()
