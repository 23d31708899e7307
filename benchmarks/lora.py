"""The hand-over of a LoRA step with shared weights, beside offload() and merged pushes.

    python -m benchmarks.lora sglang      # or vllm

A Llama-8B-shaped bf16 model trains a rank-16 adapter on all its linear layers, and takes turns on
one GPU with a real engine that has dummy weights. All contenders use that one engine and the same
loop. The hand-over is all of a step but its block. With shared weights it is also timed without
offload(), so that the adapter and its optimizer stay on the GPU.
"""

import argparse
import copy
import dataclasses
import gc
import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import measure
from benchmarks.push import running
from benchmarks.report import quantity
from benchmarks.training import WARM_STEPS
from tests.idle.servers import GIB, cache_arguments
from tests.rlhf.lora_trainer import ENGINE_ARGS, LoraTrainer, adapted, on_meta
from tms_integrations import _memory, offload, torch_memory_saver
from tms_integrations.rlhf import Completion, Rollout

TAG = "trainer"
PROMPT = list(range(100, 132))
SHARED, ADAPTER, MERGED = "shared weights", "adapter only", "offload, merged pushes"
# Each figure's title and unit.
ROWS = {
    "hand-over": ("Hand-over", "seconds"),
    "generate": ("The generation after it", "seconds"),
    "pushed": ("Pushed in a step", "bytes"),
    "trainer link": ("All of the trainer over the link, in a step", "bytes"),
    "base link": ("Base over the link, in a step", "bytes"),
    "base host": ("Base in host memory", "bytes"),
}


def loop(name: str, rollout: Rollout, base: Any, repeats: int) -> dict[str, Any]:
    """Each figure's samples."""
    base_tensors = list(base.parameters())
    trainer = LoraTrainer(adapted(base), rate=1e-4)
    handle = offload(trainer.model, trainer.optimizer, tag=TAG)
    tagged = sum(one.nbytes for one in base_tensors if _memory.segment_at(one.data_ptr()))
    handle.pause()
    figures: dict[str, list[Any]] = {key: [] for key in (*ROWS, "phases")}
    for _ in range(WARM_STEPS + repeats):
        start = time.perf_counter()
        samples = _sample(rollout)
        figures["generate"].append(time.perf_counter() - start)
        engine_before, start = _engine_weights(rollout), time.perf_counter()
        with rollout.step(trainer.model, trainer=handle):
            trainer.step(PROMPT, samples)
            torch.cuda.synchronize()
            came_in = torch_memory_saver.stats()[TAG].last_move_bytes
            engine_during = _engine_weights(rollout)
        torch.cuda.synchronize()
        phases = rollout.last_step or {}
        figures["hand-over"].append(time.perf_counter() - start - phases["train"].seconds)
        figures["phases"].append({key: phase.seconds for key, phase in phases.items()})
        figures["pushed"].append(phases["push"].bytes)

        stats, engine = torch_memory_saver.stats(), _engine_weights(rollout)
        own, moments = stats[TAG], stats[f"{TAG}.optimizer"]
        moved = came_in + own.last_move_bytes
        figures["trainer link"].append(moved + 2 * moments.last_move_bytes)
        engine_moved = engine_during["last_move_bytes"] + engine["last_move_bytes"]
        engine_moved *= engine["pauses"] > engine_before["pauses"]
        share = tagged / own.size_bytes  # The adapter has the rest of the model's tag.
        figures["base link"].append(moved * share + engine_moved)
        figures["base host"].append(own.host_bytes * share + engine_during["host_bytes"])
    print(f"{name}:\n{rollout.last_step}", flush=True)
    handle.resume()
    trainer.model.unload()
    return {key: values[WARM_STEPS:] for key, values in figures.items()}


def loop_without_offload(rollout: Rollout, base: Any, repeats: int) -> list[float]:
    """Each step's hand-over."""
    trainer, seconds = LoraTrainer(adapted(base), rate=1e-4), []
    for _ in range(WARM_STEPS + repeats):
        samples, start = _sample(rollout), time.perf_counter()
        with rollout.step(trainer.model):
            trainer.step(PROMPT, samples)
            torch.cuda.synchronize()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start - (rollout.last_step or {})["train"].seconds)
    print(f"{SHARED}, without offload():\n{rollout.last_step}", flush=True)
    trainer.model.unload()
    return seconds[WARM_STEPS:]


def _sample(rollout: Rollout) -> list[Completion]:
    return rollout.generate([PROMPT], n=4, max_new_tokens=16, ignore_eos=True)


def _engine_weights(rollout: Rollout) -> Any:
    client: Any = rollout._replicas[0].client
    return client.reports()[0]["tags"]["weights"]


def benchmark(rollout: Rollout, folder: str, repeats: int) -> dict[str, Any]:
    base, results = on_meta(folder), {}
    base_bytes = sum(one.nbytes for one in base.parameters())
    torch.zeros(1, device="cuda")  # The context is not part of the model.
    free = measure.free_gpu_bytes()
    print(f"share_weights() took {measure.timed(lambda: rollout.share_weights(base)):.2f} s")
    copies = 1 + (free - measure.free_gpu_bytes()) / base_bytes
    results[SHARED] = loop(SHARED, rollout, base, repeats) | {"copies": copies}
    results[SHARED]["without offload"] = loop_without_offload(rollout, base, repeats)

    free = measure.free_gpu_bytes()
    own = copy.deepcopy(base)
    copies = 1 + (free - measure.free_gpu_bytes()) / base_bytes
    base.to("meta")
    gc.collect()
    # The baseline comes before the engine has ever kept a backup of its weights.
    replica = rollout._replicas[0]
    traits = replica.traits
    replica.traits = dataclasses.replace(traits, adapter_obstacle="this is the baseline")
    results[MERGED] = loop(MERGED, rollout, own, repeats) | {"copies": copies}
    replica.traits = traits
    gc.collect()
    results[ADAPTER] = loop(ADAPTER, rollout, own, repeats) | {"copies": copies}
    return results


def table(results: dict[str, Any]) -> str:
    def median(name: str, key: str) -> float:
        return float(statistics.median(results[name][key]))

    rows = [["", *results], ["---"] * (1 + len(results))]
    for key, (title, unit) in ROWS.items():
        rows.append([title, *(quantity(median(name, key), unit) for name in results)])
    rows.append(
        ["Copies of the base on the GPU", *(f"{r['copies']:.2f}" for r in results.values())]
    )
    ratio = median(SHARED, "hand-over") / median(MERGED, "hand-over")
    outside = max(results[SHARED]["base link"] + results[SHARED]["base host"])
    targets = {
        f"The hand-over takes {ratio:.2f} of the baseline's; at most 0.2": ratio <= 0.2,
        "No byte of the base crosses the link or is in host memory": outside == 0,
        "The GPU holds one copy of the base": results[SHARED]["copies"] < 1.05,
    }
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    verdicts = [f"{'met' if met else 'MISSED'}: {text}" for text, met in targets.items()]
    resident = median(SHARED, "without offload")
    aside = (
        f"Without offload(), the hand-over with shared weights takes {quantity(resident, 's')}, or "
        f"{resident / median(MERGED, 'hand-over'):.2f} of the baseline's."
    )
    return "\n".join([*lines, "", aside, "", *verdicts])


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.lora",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("engine", choices=["sglang", "vllm"])
    parser.add_argument("--size", choices=["1b", "8b"], default="8b")
    parser.add_argument("--cache-gib", type=int, default=24, help="of KV cache (default: 24)")
    parser.add_argument("--repeats", type=int, default=5, help="timed steps (default: 5)")
    parser.add_argument("--output", type=Path, help="a JSON file for every sample")
    args = parser.parse_args()
    if args.repeats < 1 or args.cache_gib < 1:
        parser.error("--repeats and --cache-gib must be 1 or more")
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    cache = cache_arguments(args.engine, args.size, args.cache_gib * GIB)
    with running(args.engine, args.size, ENGINE_ARGS[args.engine] | cache) as (engine, folder):
        results = benchmark(Rollout(engine), folder, args.repeats)
        if args.output:
            args.output.write_text(json.dumps(results, indent=1), encoding="utf-8")
        print(f"{torch.cuda.get_device_name()}, {args.engine}\n{table(results)}", flush=True)


if __name__ == "__main__":
    main()
