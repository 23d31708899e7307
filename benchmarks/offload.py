"""What freeing the GPU adds to a trainer's step: offload() beside pinned, non-blocking .to("cpu").

    python -m benchmarks.offload

A Llama of 1.24B parameters trains in fp32 with fused AdamW and bf16 autocast. Each contender brings
the trainer to the GPU, takes a step, and frees the GPU. No engine runs: the GPU is idle in between.
"""

import argparse
import gc
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import measure
from tms_integrations import offload, torch_memory_saver

WARM_STEPS = 2  # the first makes the optimizer's state, and pins host memory
IDLE_SECONDS = 0.2


class Trainer:
    def __init__(self, layers: int, micro_batches: int) -> None:
        config = LlamaConfig(
            vocab_size=128256,
            hidden_size=2048,
            intermediate_size=8192,
            num_hidden_layers=layers,
            num_attention_heads=32,
            num_key_value_heads=8,
            tie_word_embeddings=True,
            use_cache=False,
        )
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = LlamaForCausalLM(config)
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


CONTENDERS: dict[str, Any] = {
    "never paused": NeverPaused,
    "offload()": lambda trainer: offload(trainer.model, trainer.optimizer),
    '.to("cpu")': ToCpu,
}


def run(make_contender: Any, args: argparse.Namespace) -> dict[str, Any]:
    trainer = Trainer(args.layers, args.micro_batches)
    contender, losses, samples = make_contender(trainer), [], []
    resident = measure.resident_bytes()
    for _ in range(WARM_STEPS + args.repeats):
        torch.cuda.synchronize()
        time.sleep(IDLE_SECONDS)
        start = time.perf_counter()
        contender.resume()
        resumed = time.perf_counter()
        losses.append(trainer.step())
        trained = time.perf_counter()
        contender.pause()
        torch.cuda.synchronize()
        end = time.perf_counter()
        samples.append((resumed - start, trained - resumed, end - trained, end - start))
    medians = map(statistics.median, zip(*samples[WARM_STEPS:], strict=True))
    stats = torch_memory_saver.stats()
    return {
        **dict(zip(["resume", "train", "pause", "step"], medians, strict=True)),
        "samples": samples,
        "losses": losses,
        "state bytes": trainer.state_bytes(),
        "host bytes": measure.resident_bytes() - resident,
        "backup bytes": sum(tag.host_bytes for tag in stats.values()),
        "left bytes": stats.untagged_bytes,
    }


def report(results: dict[str, dict[str, Any]]) -> str:
    base = results["never paused"]
    lines = [
        f"{torch.cuda.get_device_name()}, {base['state bytes'] / 1e9:.2f} GB of state",
        "",
        "| | resume | train | pause | added to a step | host memory | left on the GPU | losses |",
        "|---" * 8 + "|",
    ]
    for name, one in results.items():
        times = [one["resume"], one["train"], one["pause"], one["step"] - base["step"]]
        cells = [name, *(f"{seconds * 1000:.0f} ms" for seconds in times)]
        cells += [f"{one['host bytes'] / one['state bytes']:.3f} of the state"]
        cells += [f"{one['left bytes'] / 2**20:.0f} MiB"]
        cells += ["identical" if one["losses"] == base["losses"] else "DIFFERENT"]
        lines.append(f"| {' | '.join(cells)} |")
    ours, theirs = (results[name]["step"] - base["step"] for name in ("offload()", '.to("cpu")'))
    return "\n".join([*lines, "", f"offload() adds {ours / theirs:.2f} of the baseline's time"])


def main() -> int:
    """Returns 1 if any contender's losses differ from those of the run that never paused."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.offload",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--repeats", type=int, default=5, help="timed steps (default: 5)")
    parser.add_argument("--layers", type=int, default=16, help="16 make 1.24B parameters")
    parser.add_argument("--micro-batches", type=int, default=4, help="of 4,096 tokens each")
    parser.add_argument("--output", type=Path, help="a JSON file for every sample")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False

    results = {}
    for name, make_contender in CONTENDERS.items():
        results[name] = run(make_contender, args)
        gc.collect()
        torch.cuda.empty_cache()
    print(report(results), flush=True)
    if args.output:
        args.output.write_text(json.dumps(results, indent=1), encoding="utf-8")
    return any(one["losses"] != results["never paused"]["losses"] for one in results.values())


if __name__ == "__main__":
    sys.exit(main())
