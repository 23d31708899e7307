"""The time to the first token of servers that take turns, beside vLLM's own sleep and wake.

    python -m benchmarks.idle --vllm-python ENV/bin/python [--sglang-python ENV/bin/python]

Three Llama-8B-shaped models share one GPU, which holds one KV cache and two models' weights. For
the rows in which a neighbour is wholly evicted, another process takes the room of one model's
weights. The baseline is a script that puts a vLLM server without the plugin to sleep, wakes it and
sends the request. With equal models, that is the work of a switch between two.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.report import quantity
from tests.engines.models import write_llama
from tests.engines.servers import PROMPTS, Server
from tests.idle import servers as idle_servers
from tests.idle.servers import GIB, TITLES, notice_of, wait_for_state
from tests.neighbour import RealNeighbour
from tms_integrations._neighbours import Turns

SIZE = "8b"
WEIGHT_BYTES = idle_servers.weight_bytes(SIZE)
CONTEXTS_BYTES = 6 * GIB
AWAKE_REPEATS = 30
BASELINE = "vLLM's own sleep and wake"
# The first two take turns, and the third releases its context.
IDLE_SETTINGS = [
    {"TMS_IDLE_SLEEP": "forever"},
    {"TMS_IDLE_SLEEP": "forever"},
    {"TMS_IDLE_SLEEP": "1s", "TMS_IDLE_RELEASE_CONTEXT": "2s"},
]
# By a server's state before its request, and its neighbour's after it.
TARGETS = {
    "asleep; neighbour asleep": "at most 0.55 of the baseline",
    "KV cache released; neighbour KV cache released": "at most 0.2 of the baseline",
    "context released": "at most 2 s",
    "awake": "as with idling off",
}


class Samples:
    """Prints each sample as it comes, so that a failure loses none of the earlier ones."""

    def __init__(self, repeats: int) -> None:
        self.repeats = repeats
        self.seconds: defaultdict[tuple[str, str], list[float]] = defaultdict(list)

    def add(self, engine: str, case: str, seconds: float) -> None:
        self.seconds[TITLES[engine], case].append(seconds)
        print(f"{TITLES[engine]}, {case}: {seconds:.4f} s", file=sys.stderr, flush=True)

    def baseline(self, server: Server) -> None:
        for repeat in range(1 + self.repeats):  # The first sleep takes the host memory.
            start = time.perf_counter()
            server.release()
            server.resume()
            first_token(server)
            if repeat:
                self.add("vllm", BASELINE, time.perf_counter() - start)

    def awake(self, engine: str, server: Server, case: str) -> None:
        first_token(server)
        self.seconds[TITLES[engine], case] += [first_token(server) for _ in range(AWAKE_REPEATS)]

    def switches(self, pair: list[tuple[str, Server]]) -> None:
        """A sample is filed under the states that were seen, and not those that were intended."""
        for repeat in range(2 + self.repeats):
            for (engine, server), (_, neighbour) in (pair, pair[::-1]):
                before = notice_of(server).state
                seconds = first_token(server)
                if repeat >= 2:
                    self.add(engine, f"{before}; neighbour {notice_of(neighbour).state}", seconds)

    def restores(self, engine: str, server: Server, neighbour: Server) -> None:
        for _ in range(self.repeats):
            wait_for_state(server, "context released", 60)
            print(f"It holds {server.gpu_bytes() >> 20} MiB.", file=sys.stderr, flush=True)
            first_token(neighbour)
            self.add(engine, "context released", first_token(server))

    def table(self) -> str:
        baseline = statistics.median(self.seconds["vLLM", BASELINE])
        rows = [["Engine", "State", "First token", "Range", "Of the baseline", "Target"]]
        rows.append(["---"] * len(rows[0]))
        for (engine, case), seconds in self.seconds.items():
            median = statistics.median(seconds)
            spread = f"{quantity(min(seconds), 's')} to {quantity(max(seconds), 's')}"
            figures = [quantity(median, "s"), spread, f"{median / baseline:.2f}"]
            rows.append([engine, case, *figures, TARGETS.get(case, "")])
        return "\n".join("| " + " | ".join(row) + " |" for row in rows)


def first_token(server: Server) -> float:
    start = time.perf_counter()
    server.complete(PROMPTS[0], 1)
    return time.perf_counter() - start


def measure(lineup: list[tuple[str, str]], scratch: Path, samples: Samples) -> None:
    model = write_llama(scratch / "model", SIZE)
    gpu, total = idle_servers.only_gpu()
    cache_bytes = total - int(2.5 * WEIGHT_BYTES) - CONTEXTS_BYTES
    with ExitStack() as stack:

        def start(name: str, engine: str, python: str, cache: int, env: dict[str, str]) -> Server:
            server = idle_servers.start(engine, python, model, SIZE, scratch / name, cache, env)
            return stack.enter_context(closing(server))

        # While this process has the turn, those that idle import their code, and then wait.
        turn = stack.enter_context(closing(Turns("the benchmark")))
        turn.describe(gpus=[gpu], change="start")
        ours = [
            (engine, start(f"idling-{number}", engine, python, cache_bytes, IDLE_SETTINGS[number]))
            for number, (engine, python) in enumerate(lineup)
        ]
        others = {"vllm": start("own", *lineup[0], cache_bytes, {"TMS_PLUGIN": "0"})}
        if lineup[1][0] == "sglang":
            others["sglang"] = start("off", *lineup[1], GIB // 4, {})
        for server in others.values():
            server.wait()
        for _, server in ours:
            wait_for_state(server, "starting", 300)
        for engine, server in others.items():
            samples.awake(engine, server, "awake, idling off")
        samples.baseline(others["vllm"])
        for server in others.values():
            server.close()

        ballast = RealNeighbour()
        stack.callback(ballast.leave)
        while not ballast.take(WEIGHT_BYTES):  # until the driver has freed those servers' memory
            time.sleep(0.1)
        turn.close()
        for _, server in ours:
            server.wait()
        samples.switches(ours[:2])
        ballast.drop()
        samples.switches(ours[:2])
        for engine, server in dict(ours[:2]).items():
            samples.awake(engine, server, "awake")
        # This comes last, because some drivers and containers cannot release a context.
        samples.restores(*ours[2], neighbour=ours[0][1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    idle_servers.add_python_options(parser)
    parser.add_argument("--repeats", type=int, default=4, help="samples of each switch")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), metavar="FOLDER")
    options = parser.parse_args()
    if not options.vllm_python:
        parser.error("the baseline needs --vllm-python")
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more")

    samples = Samples(options.repeats)
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            measure(idle_servers.lineup(options), Path(scratch), samples)
        finally:
            for log in Path(scratch).glob("*/server.log"):
                (options.output / f"idle-{log.parent.name}.log").write_bytes(log.read_bytes())
            figures = {", ".join(key): seconds for key, seconds in samples.seconds.items()}
            (options.output / "idle.json").write_text(json.dumps(figures, indent=2) + "\n")
            if ("vLLM", BASELINE) in samples.seconds:
                print(text := samples.table())
                (options.output / "idle.md").write_text(text + "\n")


if __name__ == "__main__":
    main()
