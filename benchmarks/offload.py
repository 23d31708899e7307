"""What freeing the GPU adds to a trainer's step: offload() beside pinned, non-blocking .to("cpu").

    python -m benchmarks.offload

Each contender brings a 1.24B fp32 AdamW trainer to the GPU, takes a step, and frees the GPU. No
engine runs: the GPU is idle in between.
"""

import argparse
import gc
import json
import statistics
import sys
import time
from typing import Any

import torch

from benchmarks import measure, training
from benchmarks.training import WARM_STEPS, NeverPaused, ToCpu, Trainer
from tms_integrations import offload, torch_memory_saver

IDLE_SECONDS = 0.2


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


def report(results: dict[str, dict[str, Any]], link: dict[str, float]) -> str:
    base = results["never paused"]
    lines = [
        training.describe(base["state bytes"], link),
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
    training.add_arguments(parser)
    parser.add_argument("--layers", type=int, default=16, help="16 make 1.24B parameters")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    training.make_deterministic()

    results = {}
    for name, make_contender in CONTENDERS.items():
        results[name] = run(make_contender, args)
        gc.collect()
        torch.cuda.empty_cache()
    print(report(results, training.link_speeds()), flush=True)
    if args.output:
        args.output.write_text(json.dumps(results, indent=1), encoding="utf-8")
    return any(one["losses"] != results["never paused"]["losses"] for one in results.values())


if __name__ == "__main__":
    sys.exit(main())
