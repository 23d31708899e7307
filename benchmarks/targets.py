"""The project's speed and memory targets, each as a ratio of figures from one run."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.plan import PEERS
from benchmarks.results import Results

# "No faster than the data" is a cost per byte of 1.0 at most; two timings differ by this much.
_GROWTH_NOISE = 1.10


@dataclass(frozen=True)
class Target:
    name: str
    value: float | None
    limit: float
    at_least: bool = False
    unit: str = "x"

    @property
    def met(self) -> bool | None:
        if self.value is None:
            return None
        return self.value >= self.limit if self.at_least else self.value <= self.limit


def evaluate(results: Results) -> list[Target]:
    """Every target of the suites that ran. One that lacks a contender has no value."""
    groups = (_weights, _discards, _others, _disk, _growth)
    return [
        target for group in groups for suite, target in group(results) if suite in results.figures
    ]


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return None if top is None or not bottom else top / bottom


def _best_peer(results: Results, suite: str, *figures: str) -> float | None:
    values = (results.value(suite, peer, figure) for peer in PEERS for figure in figures)
    return min((value for value in values if value is not None), default=None)


def _weights(results: Results) -> Iterator[tuple[str, Target]]:
    def faster(name: str, suite: str, figure: str, limit: float, *theirs: str) -> Target:
        peer = _best_peer(results, "weights", figure, *theirs)
        value = _ratio(peer, results.value(suite, "ours", figure))
        return Target(f"{name}: faster than the best peer", value, limit, at_least=True)

    def of_raw(name: str, suite: str, figure: str, limit: float) -> Target:
        value = _ratio(
            *(results.value(*at, figure) for at in ((suite, "ours"), ("weights", "raw")))
        )
        return Target(f"{name}: of the raw pinned copy's time", value, limit)

    first, changed = "first pause seconds", "pause, all changed seconds"
    yield "weights", faster("First pause", "weights", first, 8)
    yield "prepared", faster("First pause after prepare()", "prepared", first, 20)
    # A peer does the same work whatever has changed, so its fastest warm pause of any kind counts.
    warm = (changed, "pause, unchanged seconds", "pause, 1% changed seconds")
    yield "weights", faster("Pause, unchanged", "weights", warm[1], 10, *warm)
    yield "weights", faster("Pause, 1% changed", "weights", warm[2], 8, *warm)
    yield "weights", of_raw("Pause, all changed", "weights", changed, 0.85)
    yield "weights", of_raw("Resume", "weights", "resume seconds", 0.80)
    for name, figure in (("pause", changed), ("resume", "resume seconds")):
        yield "incompressible", of_raw(f"Incompressible {name}", "incompressible", figure, 1.10)
    for suite, name, limit in (("weights", "", 0.75), ("incompressible", ", incompressible", 1.05)):
        ours = functools.partial(results.value, suite, "ours")
        value = _ratio(ours("host bytes"), ours("data bytes"))
        yield suite, Target(f"Host memory{name}: of the data", value, limit)


def _discards(results: Results) -> Iterator[tuple[str, Target]]:
    cycle = "cycle seconds"
    value = _ratio(results.value("discard", "ours", cycle), _best_peer(results, "discard", cycle))
    yield "discard", Target("KV cache discard cycle: of the best peer's time", value, 1.2)
    value = _ratio(_best_peer(results, "small", cycle), results.value("small", "ours", cycle))
    name = "4,000 tensors, discard cycle: faster than the best peer"
    yield "small", Target(name, value, 10, at_least=True)


def _others(results: Results) -> Iterator[tuple[str, Target]]:
    value = _ratio(results.value("replay", "ours", "check seconds"), 1e-6)
    yield "replay", Target("The check before a graph's replay", value, 2, unit=" µs")
    theirs, ours = (
        results.value("trainer", who, "first cycle seconds") for who in ("upstream", "ours")
    )
    name = "Trainer's pause plus resume: faster than upstream"
    yield "trainer", Target(name, _ratio(theirs, ours), 5, at_least=True)


def _disk(results: Results) -> Iterator[tuple[str, Target]]:
    figure = functools.partial(results.value, "disk")
    for move in ("pause", "resume"):
        ours, raw = (
            _ratio(figure(who, "data bytes"), figure(who, f"{move} seconds"))
            for who in ("ours", "raw")
        )
        name = f"Disk {move}: of direct I/O's rate"
        yield "disk", Target(name, _ratio(ours, raw), 0.85, at_least=True)
    value = _ratio(figure("ours", "peak host bytes"), 2**30)
    yield "disk", Target("Disk: extra host memory", value, 1, unit=" GiB")
    value = _ratio(figure("ours", "pause, unchanged seconds"), 1e-3)
    yield "disk", Target("Disk pause, unchanged", value, 100, unit=" ms")


def _growth(results: Results) -> Iterator[tuple[str, Target]]:
    figure = functools.partial(results.value, "scale")
    steps = (("1.6 GB", "16 GB"), ("16 GB", "64 GB"), ("4,000 tensors", "40,000 tensors"))
    for smaller, larger in steps:
        for name in ("first pause", "pause, all changed", "resume", "host"):
            key, label = (f"{name} seconds", name) if name != "host" else ("host bytes", "memory")
            before, after = (
                _ratio(figure(case, key), figure(case, "data bytes")) for case in (smaller, larger)
            )
            title = f"From {smaller} to {larger}: {label}, per byte"
            yield "scale", Target(title, _ratio(after, before), _GROWTH_NOISE)
