"""What the whole hand-over adds to an RL step: offload() beside pinned, non-blocking .to("cpu").

    python -m benchmarks.step sglang      # or vllm

A 1.24B fp32 AdamW trainer and a real engine take turns on one GPU. Both contenders release, push to
and resume the engine through Rollout, so they differ only in how the trainer comes and goes. The
command also times a push from the backup of a paused trainer.
"""

import argparse
import collections
import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import measure, training
from benchmarks.push import running
from benchmarks.training import WARM_STEPS, ToCpu, Trainer
from tms_integrations import offload
from tms_integrations.rlhf import Rollout

Step = Callable[[], float]  # returns the loss


def never_paused(trainer: Trainer, rollout: Rollout) -> Step:
    return trainer.step


def offloaded(trainer: Trainer, rollout: Rollout) -> Step:
    handle = offload(trainer.model, trainer.optimizer)
    handle.pause()

    def step() -> float:
        with rollout.step(trainer.model, trainer=handle):
            return trainer.step()

    return step


def to_cpu(trainer: Trainer, rollout: Rollout) -> Step:
    mover = ToCpu(trainer)
    mover.pause()

    def step() -> float:
        with rollout.step():
            mover.resume()
            loss = trainer.step()
            rollout.update_weights(trainer.model)
            mover.pause()
        return loss

    return step


CONTENDERS = {"never paused": never_paused, "offload()": offloaded, '.to("cpu")': to_cpu}


def sample(rollout: Rollout) -> tuple[list[int], list[float]]:
    (one,) = rollout.generate([range(100, 120)], max_new_tokens=16, temperature=0, ignore_eos=True)
    return one.token_ids, one.logprobs


def run(make_step: Any, rollout: Rollout, args: argparse.Namespace) -> dict[str, Any]:
    trainer = Trainer(16, args.micro_batches)
    step, losses, seconds = make_step(trainer, rollout), [], []
    phases = collections.defaultdict(list)
    for _ in range(WARM_STEPS + args.repeats):
        sample(rollout)
        torch.cuda.synchronize()
        start = time.perf_counter()
        losses.append(step())
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        for name, phase in (rollout.last_step if make_step is offloaded else {}).items():
            phases[name].append(phase.seconds)
    if make_step is never_paused:
        rollout.update_weights(trainer.model)
    return {
        "step": statistics.median(seconds[WARM_STEPS:]),
        "samples": seconds,
        "phases": {name: statistics.median(each[WARM_STEPS:]) for name, each in phases.items()},
        "losses": losses,
        "output": sample(rollout),
        "state bytes": trainer.state_bytes(),
    }


def time_pushes(rollout: Rollout, repeats: int) -> dict[str, Any]:
    """The same weights from the GPU, and from their backup."""
    model = Trainer(16, 0).model
    weights, handle = dict(model.named_parameters()), offload(model, tag="pushed")
    result: dict[str, Any] = {"bytes": sum(one.nbytes for one in weights.values())}
    outputs = []
    for name, prepare in ("active", handle.resume), ("paused", handle.pause):
        prepare()
        rollout.update_weights(
            {key: torch.zeros(one.shape, device="cuda") for key, one in weights.items()}
        )
        pushes = [measure.timed(lambda: rollout.update_weights(weights)) for _ in range(repeats)]
        result[name] = statistics.median(pushes)
        outputs.append(sample(rollout))
    if outputs[0] != outputs[1]:
        raise RuntimeError("the push from the backup led to another output")
    return result


def benchmark(engine: Any, args: argparse.Namespace) -> bool:
    """Returns whether all contenders had the same losses, and left the engine the same weights."""
    rollout = Rollout(engine, dtype=torch.bfloat16)
    results = {}
    for name, make_step in CONTENDERS.items():
        results[name] = run(make_step, rollout, args)
        gc.collect()
        torch.cuda.empty_cache()
    pushes, link = time_pushes(rollout, args.repeats), training.link_speeds()
    if args.output:
        everything = {"steps": results, "pushes": pushes, "link": link}
        args.output.write_text(json.dumps(everything, indent=1), encoding="utf-8")

    base, ours, theirs = results.values()
    added = [one["step"] - base["step"] for one in (ours, theirs)]
    same = all(one[key] == base[key] for one in (ours, theirs) for key in ("losses", "output"))
    over_link = pushes["bytes"] / link["in"]
    lines = [
        training.describe(base["state bytes"], link),
        f"Training alone takes {_ms(base['step'])}.",
        f'The hand-over adds {_ms(added[0])} with offload() and {_ms(added[1])} with .to("cpu"): '
        f"{added[0] / added[1]:.2f} of the baseline's time.",
        *(f"  {name:<16}{_ms(seconds):>8}" for name, seconds in ours["phases"].items()),
        f"Losses and the engine's output are {'identical' if same else 'DIFFERENT'}.",
        f"A push of {pushes['bytes'] / 1e9:.2f} GB takes {_ms(pushes['active'])} from the GPU, and "
        f"{_ms(pushes['paused'])} from a backup: {pushes['paused'] / over_link:.2f} times the "
        f"link's {_ms(over_link)}.",
    ]
    print("\n".join(lines), flush=True)
    return same


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms"


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.step",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("engine", choices=["sglang", "vllm"])
    training.add_arguments(parser)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    with running(args.engine, "1b") as (engine, _):
        training.make_deterministic()
        return 0 if benchmark(engine, args) else 1


if __name__ == "__main__":
    sys.exit(main())
