"""A colocated trainer's step as slime takes it, written only against torch_memory_saver's API.

The process has to start with that package's hook preloaded, ``TMS_INIT_ENABLE=1`` and
``TMS_INIT_ENABLE_CPU_BACKUP=1``. The tests run the same code with a small model.
"""

import gc
import hashlib
import os

import torch
from torch_memory_saver import torch_memory_saver as saver
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import measure
from benchmarks.measure import Figures, timed
from benchmarks.plan import Options
from benchmarks.reader import Reader
from benchmarks.workloads import WrongContentsError


class Trainer:
    """A Llama in fp32 with Adam. Unshrunk: 1B parameters, so 12 GB kept and 4 GB of gradients."""

    def __init__(self, shrink: int) -> None:
        heads = max(1, round(16 / shrink**0.5))
        config = LlamaConfig(
            vocab_size=2000 * heads,
            hidden_size=128 * heads,
            intermediate_size=352 * heads,
            num_hidden_layers=17,
            num_attention_heads=heads,
            use_cache=False,
            attn_implementation="eager",
        )
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = LlamaForCausalLM(config)
        parameters = list(self.model.parameters())
        sizes = [parameter.numel() for parameter in parameters]
        with saver.region(tag="gradients", enable_cpu_backup=False):
            self._gradients = torch.empty(sum(sizes), device="cuda")
        for parameter, gradient in zip(parameters, self._gradients.split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)
        self._optimizer = torch.optim.Adam(parameters, lr=1e-4, fused=True)
        self._tokens = torch.randint(config.vocab_size, (2, 128), device="cuda")

    def step(self) -> float:
        self._gradients.zero_()
        loss = self.model(input_ids=self._tokens, labels=self._tokens).loss
        loss.backward()
        self._optimizer.step()
        return float(loss.item())


def run(reader: Reader, options: Options, figures: Figures) -> list[float]:
    """Pause between steps, and return the losses once they match a run that never paused."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    trainer = Trainer(options.shrink)
    losses = [trainer.step()]
    for cycle in measure.repeats(options.repeats):
        pause, resume = _sleep_and_wake(trainer, reader, figures)
        name = "later" if cycle else "first"
        figures[f"{name} pause seconds"].append(pause)
        figures[f"{name} resume seconds"].append(resume)
        figures[f"{name} cycle seconds"].append(pause + resume)
        losses.append(trainer.step())
    losses.append(trainer.step())  # Only this loss depends on the last restored Adam state.

    del trainer
    gc.collect()
    reference = Trainer(options.shrink)
    expected = [reference.step() for _ in losses]
    if losses != expected:
        raise WrongContentsError(f"the losses were {losses}, and {expected} with no pause")
    return losses


def _sleep_and_wake(trainer: Trainer, reader: Reader, figures: Figures) -> tuple[float, float]:
    weight = trainer.model.model.layers[0].mlp.up_proj.weight.detach()
    expected = hashlib.sha256(weight.cpu().numpy().tobytes()).hexdigest()
    free = measure.free_gpu_bytes()
    figures["data bytes"].append(torch.cuda.memory_allocated())
    pause = timed(lambda: (saver.pause("gradients"), saver.pause("default")))
    figures["freed bytes"].append(measure.free_gpu_bytes() - free)
    with saver.disable():
        staged = saver.get_cpu_backup(weight, zero_copy=True).cuda()
        found = reader.digest(staged)
        del staged
        torch.cuda.ipc_collect()
    if found != expected:
        raise WrongContentsError("the other process read other weights than the trainer's")
    return pause, timed(saver.resume)
