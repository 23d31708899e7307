"""Times a push of 8B weights on one GPU, beside sending them tensor by tensor.

    python -m benchmarks.push sglang      # or vllm; needs that engine and 36 GiB of GPU memory

The engine runs as `sgl.Engine` or `vllm.LLM`. Both ways are timed from a serving engine to a
serving engine with no stale cache. The tensor-by-tensor way uses one update session and drops the
cache once. Every push changes every weight, and both ways have to lead to the same output.

The cost of verifying is timed on the push inside a step, once the weights are resumed: onto
dropped weights with verification, and onto kept weights as if the engine had no plugin. The time
that the worker spends on its markers at the release and the resume is added to the first.
"""

import argparse
import base64
import dataclasses
import json
import os
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from tests.engines import launch
from tests.engines.models import SHAPES, write_llama
from tms_integrations.rlhf import Completion, Rollout

Weights = dict[str, torch.Tensor]
BASELINE = "tensor by tensor"


@contextmanager
def running(name: str, size: str, args: dict[str, Any] | None = None) -> Iterator[tuple[Any, str]]:
    """The engine, with dummy weights and a small KV cache, and its model's folder."""
    with tempfile.TemporaryDirectory() as folder:
        model = write_llama(Path(folder, "model"), size)
        if name == "sglang":
            os.environ.update(launch.sglang_environment(folder))
            import sglang

            args = launch.merged(launch.SGLANG_ARGS, {"max_total_tokens": 2048}, args)
            with sglang.Engine(model_path=model, load_format="dummy", **args) as engine:
                yield engine, model
        else:
            os.environ.update(launch.vllm_environment(), VLLM_ALLOW_INSECURE_SERIALIZATION="1")
            import vllm

            transfer = {"weight_transfer_config": {"backend": "ipc"}}
            args = launch.merged(launch.VLLM_ARGS, transfer, args)
            llm = vllm.LLM(model, load_format="dummy", **args)
            try:
                yield llm, model
            finally:
                llm.llm_engine.engine_core.shutdown()


def shapes_of(model: str) -> dict[str, torch.Size]:
    import transformers

    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(model)
        skeleton = transformers.AutoModelForCausalLM.from_config(config)
    return {name: parameter.shape for name, parameter in skeleton.named_parameters()}


def one_by_one_sglang(engine: Any, weights: Weights) -> None:
    replies = [engine.begin_weight_update()]
    for pair in weights.items():
        replies.append(engine.update_weights_from_tensor([pair], flush_cache=False))
    replies.append(engine.end_weight_update())
    if not (all(success for success, _ in replies) and engine.flush_cache().success):
        raise RuntimeError(f"SGLang refused the update: {set(replies)}")


def one_by_one_vllm(llm: Any, weights: Weights) -> None:
    gpu = str(torch.cuda.get_device_properties(0).uuid)
    llm.init_weight_transfer_engine({"init_info": {"packed": False}})
    llm.start_weight_update()
    for name, tensor in weights.items():
        handles = pickle.dumps([{gpu: reduce_tensor(tensor)[1]}])
        info = {"names": [name], "dtype_names": ["bfloat16"], "shapes": [list(tensor.shape)]}
        encoded = {"ipc_handles_pickled": base64.b64encode(handles).decode()}
        llm.update_weights({"update_info": info | encoded})
    llm.finish_weight_update()
    llm.reset_prefix_cache()


def measure(
    name: str, engine: Any, shapes: dict[str, torch.Size], bucket_sizes: list[str], repeats: int
) -> dict[str, Any]:
    weights = {
        key: torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, 0.02)
        if len(shape) > 1
        else torch.ones(shape, dtype=torch.bfloat16, device="cuda")
        for key, shape in shapes.items()
    }
    ways: dict[str, Callable[[Weights], None]] = {
        f"buckets of {size}": Rollout(engine, bucket_size=size).update_weights
        for size in bucket_sizes
    }
    ways[BASELINE] = partial(one_by_one_sglang if name == "sglang" else one_by_one_vllm, engine)
    sampler = Rollout(engine)

    seconds: dict[str, list[float]] = {way: [] for way in ways}
    extra = dict.fromkeys(ways, 0)
    outputs: dict[float, list[Completion]] = {}
    for _ in range(repeats):
        for way, push in ways.items():
            # Doubling and halving are exact, so there are just two sets of weights.
            for factor in (2, 0.5):
                torch._foreach_mul_(list(weights.values()), factor)
                torch.cuda.synchronize()
                torch.cuda.reset_peak_memory_stats()
                before, start = torch.cuda.memory_reserved(), time.perf_counter()
                push(weights)
                seconds[way].append(time.perf_counter() - start)
                extra[way] = max(extra[way], torch.cuda.max_memory_reserved() - before)
                output = sampler.generate([list(range(100, 120))], max_new_tokens=4, temperature=0)
                if output != outputs.setdefault(factor, output):
                    raise RuntimeError(f"{way} led to {output}, not {outputs[factor]}")
    if outputs[2] == outputs[0.5]:
        raise RuntimeError("the pushes did not change the engine's output")
    return {
        "engine": name,
        "gpu": torch.cuda.get_device_name(),
        "tensors": len(weights),
        "bytes": sum(tensor.nbytes for tensor in weights.values()),
        "largest_tensor_bytes": max(tensor.nbytes for tensor in weights.values()),
        "seconds": seconds,
        "verification_seconds": measure_verification(engine, weights, 2 + 3 * repeats),
        "extra_trainer_bytes": extra,
    }


def measure_verification(engine: Any, weights: Weights, repeats: int) -> dict[str, list[float]]:
    verified, unverified = Rollout(engine), Rollout(engine)
    replica: Any = unverified._replicas[0]
    replica.traits = dataclasses.replace(replica.traits, verifies=False)
    replica.client._has_plugin = False

    def marker_seconds() -> float:
        client: Any = verified._replicas[0].client
        return float(client.reports()[0]["weights"]["marker_seconds"])

    def timed_push(rollout: Rollout) -> float:
        start = time.perf_counter()
        rollout.update_weights(weights)
        seconds = time.perf_counter() - start
        rollout.resume_memory_occupation()
        return seconds

    samples: dict[str, list[float]] = {"unverified": [], "verified": [], "markers": []}
    for _ in range(repeats):
        unverified.release_memory_occupation()
        unverified.resume_memory_occupation("weights")
        samples["unverified"].append(timed_push(unverified))
        before = marker_seconds()
        verified.release_memory_occupation(keep_weights=False)
        verified.resume_memory_occupation("weights")
        samples["verified"].append(timed_push(verified))
        samples["markers"].append(marker_seconds() - before)
    return samples


def table(run: dict[str, Any]) -> str:
    lines = [
        f"{run['engine']} on {run['gpu']}: {run['tensors']} tensors, {run['bytes'] / 1e9:.2f} GB",
        "",
        "| | first | median | slowest | speed-up | extra GPU memory |",
        "|---|---|---|---|---|---|",
    ]
    baseline = statistics.median(run["seconds"][BASELINE])
    for way, samples in run["seconds"].items():
        median = statistics.median(samples)
        times = " | ".join(f"{each * 1000:.0f} ms" for each in (samples[0], median, max(samples)))
        extra = run["extra_trainer_bytes"][way] >> 20
        lines.append(f"| {way} | {times} | {baseline / median:.1f}x | {extra} MiB |")
    ms = {way: 1000 * statistics.median(each) for way, each in run["verification_seconds"].items()}
    cost = (ms["verified"] + ms["markers"]) / ms["unverified"] - 1
    lines += [
        "",
        f"A step's push: {ms['unverified']:.0f} ms unverified, {ms['verified']:.0f} ms verified, "
        f"and {ms['markers']:.0f} ms for the markers. Verifying adds {cost:.1%}.",
    ]
    return "\n".join(lines)


def save(run: dict[str, Any], folder: Path) -> None:
    print(table(run), flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"push-{run['engine']}.md").write_text(table(run) + "\n")
    (folder / f"push-{run['engine']}.json").write_text(json.dumps(run, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("engine", choices=["sglang", "vllm"])
    parser.add_argument("--size", choices=SHAPES, default="8b")
    parser.add_argument("--bucket-size", nargs="+", default=["512MiB"], metavar="SIZE")
    parser.add_argument("--repeats", type=int, default=3, help="pairs of pushes for each way")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), metavar="FOLDER")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    with running(options.engine, options.size) as (engine, model):
        shapes = shapes_of(model)
        run = measure(options.engine, engine, shapes, options.bucket_size, options.repeats)
        save(run, options.output)


if __name__ == "__main__":
    main()
