"""The trainer that the offloading benchmarks share, and the ways to take it off the GPU.

A Llama of 1.24B parameters trains in fp32 with fused AdamW and bf16 autocast.
"""

import argparse
import os
import statistics
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import measure
from tests.engines.models import SHAPES

WARM_STEPS = 2  # the first makes the optimizer's state, and pins host memory


class Trainer:
    def __init__(self, layers: int, micro_batches: int, wrap: Any = None) -> None:
        config = LlamaConfig(**SHAPES["1b"] | {"num_hidden_layers": layers}, use_cache=False)
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = LlamaForCausalLM(config)
        if wrap:
            wrap(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self._shape = (micro_batches, 4, 1024)

    def step(self) -> float:
        for tokens in torch.randint(self.model.config.vocab_size, self._shape).cuda():
            with torch.autocast("cuda", torch.bfloat16):
                loss = self.model(input_ids=tokens, labels=tokens).loss
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(loss.item())

    def state_bytes(self) -> int:
        moments = [one for state in self.optimizer.state.values() for one in state.values()]
        return sum(one.nbytes for one in (*self.model.parameters(), *moments))


class NeverPaused:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def resume(self) -> None:
        pass

    def pause(self) -> None:
        pass


class ToCpu(NeverPaused):
    """What verl does. torch pins the host tensors, and keeps their memory for the next step."""

    def resume(self) -> None:
        self._to("cuda")

    def pause(self) -> None:
        self._to("cpu")
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def _to(self, device: str) -> None:
        self.trainer.model.to(device, non_blocking=True)
        for state in self.trainer.optimizer.state.values():
            for name, value in state.items():
                state[name] = value.to(device, non_blocking=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repeats", type=int, default=5, help="timed steps (default: 5)")
    parser.add_argument("--micro-batches", type=int, default=4, help="of 4,096 tokens each")
    parser.add_argument("--output", type=Path, help="a JSON file for every sample")


def make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False


def link_speeds() -> dict[str, float]:
    """Bytes per second of one copy of 1 GiB between the GPU and pinned memory."""
    host = torch.empty(2**30, dtype=torch.uint8, pin_memory=True)
    gpu = torch.empty_like(host, device="cuda")
    copies = {"out": lambda: host.copy_(gpu), "in": lambda: gpu.copy_(host)}
    return {
        way: host.nbytes / statistics.median(measure.timed(copy) for _ in range(7))
        for way, copy in copies.items()
    }


def describe(state_bytes: int, link: dict[str, float]) -> str:
    return (
        f"{torch.cuda.get_device_name()}, {state_bytes / 1e9:.2f} GB of state; the link carries "
        f"{link['out'] / 1e9:.0f} GB/s out and {link['in'] / 1e9:.0f} GB/s in"
    )
