"""Times release, resume and decoding through real servers, with the plugin on and off.

    python -m benchmarks.engines --sglang-python ENV/bin/python --vllm-python ENV/bin/python

Every server holds a Llama-8B-shaped model with the engine's own dummy weights. They start
together, which takes about 18 GiB of GPU memory each, and are then timed one at a time over HTTP.
With the plugin off, SGLang's saver runs at its fastest setting, TMS_RETAIN_CPU_BACKUP=1.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.report import quantity
from tests.engines.models import SHAPES, write_llama
from tests.engines.servers import PROMPTS, Server, SGLangServer, VllmServer

ENGINES = {"sglang": ("SGLang", SGLangServer), "vllm": ("vLLM", VllmServer)}
KV_TOKENS = 8192
DECODE_TOKENS = 64
DECODE_ROUNDS = 20
Figures = dict[str, list[float]]


def main() -> None:
    options = _options()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        servers = _start(options, Path(scratch), stack)
        for server in servers.values():
            server.wait()
        figures = measure(servers, options.repeats)
        logs = {name: server.log() for name, server in servers.items()}
    for name, log in logs.items():
        if ("manages the GPU memory" in log) != name.endswith("ours"):
            sys.exit(f"{name} ran on the wrong allocator:\n{log[-4000:]}")

    text = table(figures)
    print(text)
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "engines.md").write_text(text + "\n")
    run = {"gpu": _gpu_name(), "size": options.size, "kv_tokens": KV_TOKENS, "samples": figures}
    (options.output / "engines.json").write_text(json.dumps(run, indent=2) + "\n")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for engine, (title, _) in ENGINES.items():
        parser.add_argument(
            f"--{engine}-python", metavar="PATH", help=f"a Python with {title} and this package"
        )
    parser.add_argument("--size", choices=SHAPES, default="8b")
    parser.add_argument("--repeats", type=int, default=3, help="samples of each later move")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), metavar="FOLDER")
    options = parser.parse_args()
    if not (options.sglang_python or options.vllm_python):
        parser.error("give --sglang-python, --vllm-python or both")
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    return options


def _start(options: argparse.Namespace, scratch: Path, stack: ExitStack) -> dict[str, Server]:
    model = write_llama(scratch / "model", options.size)
    shape = SHAPES[options.size]
    head = shape["hidden_size"] // shape["num_attention_heads"]
    token_bytes = 2 * 2 * shape["num_hidden_layers"] * shape["num_key_value_heads"] * head
    kv_cache = {
        "sglang": {"max_total_tokens": KV_TOKENS},
        "vllm": {"kv_cache_memory_bytes": int(KV_TOKENS * token_bytes)},
    }
    sides = {"ours": {}, "own": {"TMS_PLUGIN": "0", "TMS_RETAIN_CPU_BACKUP": "1"}}
    servers = {}
    for engine, (title, kind) in ENGINES.items():
        if python := getattr(options, f"{engine}_python"):
            for side, env in sides.items():
                args = {"load_format": "dummy", **kv_cache[engine]}
                server = kind(model, scratch / engine / side, args, env, python)
                servers[f"{title}, {side}"] = stack.enter_context(closing(server))
    return servers


def measure(servers: dict[str, Server], repeats: int) -> dict[str, Figures]:
    figures: dict[str, Figures] = {name: {} for name in servers}
    for server in servers.values():
        server.complete(PROMPTS[0], 8)
    # In turns, so that a drift of the GPU's clock falls on every server alike.
    for _ in range(DECODE_ROUNDS):
        for name, server in servers.items():
            seconds = _timed(server.complete, PROMPTS[0], DECODE_TOKENS)
            figures[name].setdefault("decode tokens/s", []).append(DECODE_TOKENS / seconds)
    for name, server in servers.items():
        figures[name] |= _moves(server, repeats)
        print(name, json.dumps(figures[name]), file=sys.stderr, flush=True)
    return figures


def _moves(server: Server, repeats: int) -> Figures:
    # A prompt of its own: one in the prefix cache could round differently after a release.
    tokens = server.complete(PROMPTS[1], 16)
    figures = {"first release s": [_timed(server.release)]}
    figures["GPU memory left asleep bytes"] = [server.gpu_bytes()]
    figures["first resume s"] = [_timed(server.resume)]

    for weights in ("unchanged", "all changed"):
        for _ in range(repeats):
            if weights != "unchanged":
                server.change_weights()
                server.complete(PROMPTS[0], 1)  # Waits for the change to finish on the GPU.
            figures.setdefault(f"release, weights {weights} s", []).append(_timed(server.release))
            figures.setdefault(f"resume, weights {weights} s", []).append(_timed(server.resume))
        if weights == "unchanged" and server.complete(PROMPTS[1], 16) != tokens:
            raise RuntimeError("a release and resume changed the tokens")
    return figures


def _timed(step: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    step(*args)
    return time.perf_counter() - start


def table(figures: dict[str, Figures]) -> str:
    """Medians, and the range of the decoding speeds, which shows their noise."""
    rows = [["", *figures], ["---"] * (len(figures) + 1)]
    for figure in next(iter(figures.values())):
        label, unit = figure.rsplit(" ", 1)
        rows.append([label, *(_cell(column[figure], unit) for column in figures.values())])
    return "\n".join("| " + " | ".join(row) + " |" for row in rows)


def _cell(samples: list[float], unit: str) -> str:
    median = statistics.median(samples)
    if unit == "tokens/s":
        return f"{median:.1f} {unit} ({min(samples):.1f}-{max(samples):.1f})"
    return quantity(median, unit)


def _gpu_name() -> str:
    import pynvml

    pynvml.nvmlInit()
    return str(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)))


if __name__ == "__main__":
    main()
