"""The demo itself: one pause and resume, told step by step."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

from tms_integrations.cli._demo._generator import Generator
from tms_integrations.cli._demo._model import Model
from tms_integrations.saver import TorchMemorySaver


@torch.no_grad()
def run_cycle(model: Model) -> list[str]:
    """Print the cycle, and return what changed over it: "tokens", "addresses", or nothing."""
    saver = TorchMemorySaver()
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    generator = Generator(saver, model, device)
    _say("Model", model.name)
    if on_gpu:
        graph = "a captured CUDA graph" if generator.graph else "no graph (the model cannot be one)"
        _say("Device", f"{torch.cuda.get_device_name(device)}, with {graph}")
    else:
        _say("Device", "CPU, as no GPU was found; the weights wait on disk")

    tokens, addresses = generator.generate(), generator.addresses()
    _say("Generated", model.render(tokens))
    _say("Running", _memory_in_use(device))
    _timed("Paused", saver.pause, device)
    print(f"\n{saver.stats()}\n")
    _timed("Resumed", saver.resume, device)
    tokens_after = generator.generate()
    _say("Generated", model.render(tokens_after))

    changed = []
    for what, before, after in (
        ("tokens", tokens, tokens_after),
        ("addresses", addresses, generator.addresses()),
    ):
        _say(what.capitalize(), f"all {len(before)} the same" if before == after else "DIFFERENT")
        if before != after:
            changed.append(what)
    return changed


def _timed(label: str, call: Callable[[], None], device: torch.device) -> None:
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    _say(label, f"{_memory_in_use(device)}, after {seconds * 1000:.0f} ms")


def _memory_in_use(device: torch.device) -> str:
    """Ask the driver or the kernel, so that the figure does not depend on the saver."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return f"{(total - free) >> 20} MiB in use on the GPU"
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return f"{pages * os.sysconf('SC_PAGE_SIZE') >> 20} MiB resident in this process"


def _say(label: str, text: str) -> None:
    print(f"{label:<10} {text}", flush=True)
