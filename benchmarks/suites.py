"""What is timed for a memory saver. Each suite fills in ``figures`` as it goes."""

import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import measure
from benchmarks.contenders import Saver
from benchmarks.measure import Figures, timed
from benchmarks.plan import GB, Options
from benchmarks.workloads import WEIGHTS_8B, Workload, WrongContentsError, layers_of, shrunk

DISK_BYTES = 8 * GB
LARGE_BYTES = 40 * 2**30


def weights(saver: Saver, options: Options, figures: Figures) -> None:
    load = Workload(saver, "weights", "host", shrunk(WEIGHTS_8B, options.shrink))
    _first_cycle(load, figures)
    if _changed_cycles(load, options, figures) > measure.SLOW_SECONDS:
        return  # It allocates its backup anew each time, whatever has changed.
    for _ in measure.repeats(options.repeats):
        _cycle(load, figures, "pause, unchanged")
    chooser = random.Random(0)
    for _ in measure.repeats(options.repeats):
        figures["1% changed bytes"].append(load.change_some(0.01, chooser))
        _cycle(load, figures, "pause, 1% changed")
    for _ in measure.repeats(options.repeats):
        saver.pause(load.tag)
        # As when a trainer has just left: timed() gives this back before it starts the clock.
        torch.empty(LARGE_BYTES // options.shrink, dtype=torch.uint8, device=saver.device)
        figures["resume after a large free seconds"].append(timed(lambda: saver.resume(load.tag)))
        load.check()


def prepared(saver: Saver, options: Options, figures: Figures) -> None:
    load = Workload(saver, "weights", "host", shrunk(WEIGHTS_8B, options.shrink))
    figures["prepare seconds"].append(timed(lambda: saver.api.prepare(load.tag).result()))
    _first_cycle(load, figures)


def incompressible(saver: Saver, options: Options, figures: Figures) -> None:
    load = Workload(saver, "noise", "host", shrunk(WEIGHTS_8B, options.shrink), random_bits=True)
    _first_cycle(load, figures)
    _changed_cycles(load, options, figures)


def scale(saver: Saver, options: Options, figures: Figures, case: str) -> None:
    amount, unit = case.replace(",", "").split()
    if unit == "GB":
        load = Workload(saver, "weights", "host", layers_of(float(amount) * GB / options.shrink))
    else:
        sizes = [200 * 1024] * max(1, int(amount) // options.shrink)
        load = Workload(saver, "weights", "host", sizes, batch=500)
    _first_cycle(load, figures)
    _changed_cycles(load, options, figures)
    for _ in measure.repeats(options.repeats):
        _cycle(load, figures, "pause, unchanged")


def discard(saver: Saver, options: Options, figures: Figures) -> None:
    keys_and_values = [LARGE_BYTES // 2 // 64] * 64
    load = Workload(saver, "kv_cache", "none", shrunk(keys_and_values, options.shrink))
    _discard_cycles(load, options, figures)


def small(saver: Saver, options: Options, figures: Figures) -> None:
    sizes = [2**20 // 2] * max(1, 4000 // options.shrink)
    _discard_cycles(Workload(saver, "small", "none", sizes, batch=250), options, figures)


def disk(saver: Saver, options: Options, figures: Figures) -> None:
    """Random bytes, so that packing cannot flatter the rate."""
    with measure.peak_growth(figures["peak host bytes"]):
        sizes = layers_of(DISK_BYTES / options.shrink)
        load = Workload(saver, "noise", "disk", sizes, random_bits=True)
        figures["data bytes"].append(load.nbytes)
        _cycle(load, figures, "pause")
        if hasattr(saver.api, "stats"):  # Upstream writes everything again.
            _cycle(load, figures, "pause, unchanged")


def replay(saver: Saver, options: Options, figures: Figures) -> None:
    """The host's time for a launch, in alternating bursts too short to fill the launch queue."""
    counter = torch.zeros(1, device="cuda")
    plain, ours = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(plain):
        counter.add_(1)
    with saver.api.cuda_graph(ours, tag="graph"):
        counter.add_(1)
    bursts, launches = 50 * options.repeats, 100
    pairs = [(_launch(plain, launches), _launch(ours, launches)) for _ in range(bursts)]
    if counter.item() != 2 * bursts * launches:
        raise WrongContentsError(f"{2 * bursts * launches} replays counted to {counter.item()}")
    figures["plain graph seconds"].append(statistics.median(base for base, _ in pairs))
    figures["checked graph seconds"].append(statistics.median(mine for _, mine in pairs))
    figures["check seconds"].append(statistics.median(mine - base for base, mine in pairs))


def allocation(saver: Saver, options: Options, figures: Figures) -> None:
    """The host's time for each tensor, and for a cycle that follows allocations."""

    def make(nbytes: int = 1024) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=saver.device)

    def make_in_own_region() -> None:
        with saver.region("made", "none"):
            make()

    def each(step: Callable[[], object], count: int) -> float:
        return timed(lambda: [step() for _ in range(count)]) / count

    count = max(1, 4000 // options.shrink)
    with saver.region("many", "none"):
        many = [make(2**20) for _ in range(count)]
    for _ in measure.repeats(3 * options.repeats):
        figures["outside any region seconds"].append(each(lambda: make().nbytes, count))
        figures["in a region of its own seconds"].append(each(make_in_own_region, count // 4 + 1))
        with saver.region("made", "none"):
            figures["in an open region seconds"].append(each(lambda: make().nbytes, count))
            new = each(lambda: make(64 * 2**20), count // 100 + 1)
        figures["in a new segment of 64 MiB seconds"].append(new)
        saver.pause("made")
        saver.resume("made")
        # With torch's cache in use, so that the pause has to look for dead memory.
        cycle = timed(lambda: (make(64 * 2**20).nbytes, saver.pause("many"), saver.resume("many")))
        figures[f"cycle of {len(many):,} tensors after an allocation seconds"].append(cycle)


def trained(saver: Saver, options: Options, figures: Figures) -> None:
    """Needs no GPU: the fake driver packs with the reference codec, to the same bytes."""
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file

    folder = Path(options.model).expanduser()
    if not folder.is_dir():
        folder = Path(snapshot_download(options.model, allow_patterns="*.safetensors"))
    stored = [t for path in sorted(folder.glob("*.safetensors")) for t in load_file(path).values()]
    if not stored:
        raise ValueError(f"{options.model} has no .safetensors files")
    with saver.region("trained", "host"):
        tensors = [tensor.cuda() for tensor in stored]
    saver.pause("trained")
    stats = saver.api.stats()["trained"]
    figures["data bytes"].append(sum(tensor.nbytes for tensor in tensors))
    figures["allocated bytes"].append(stats.size_bytes)
    figures["packed bytes"].append(stats.last_move_bytes)
    figures["host bytes"].append(stats.host_bytes)
    saver.resume("trained")
    for tensor, original in zip(tensors, stored, strict=True):
        if not torch.equal(*(t.cpu().flatten().view(torch.uint8) for t in (tensor, original))):
            raise WrongContentsError("a trained tensor came back changed")


def _first_cycle(load: Workload, figures: Figures) -> None:
    figures["data bytes"].append(load.nbytes)
    free = measure.free_gpu_bytes()
    figures["first pause seconds"].append(timed(lambda: load.saver.pause(load.tag)))
    figures["freed bytes"].append(measure.free_gpu_bytes() - free)
    figures["host bytes"].append(measure.resident_bytes() - load.resident_before)
    figures["first resume seconds"].append(timed(lambda: load.saver.resume(load.tag)))
    load.check()


def _changed_cycles(load: Workload, options: Options, figures: Figures) -> float:
    """Returns the seconds of the slowest pause."""
    for _ in measure.repeats(options.repeats):
        load.change_all()
        _cycle(load, figures, "pause, all changed")
    return max(figures["pause, all changed seconds"])


def _cycle(load: Workload, figures: Figures, name: str) -> None:
    figures[f"{name} seconds"].append(timed(lambda: load.saver.pause(load.tag)))
    figures["host bytes"].append(measure.resident_bytes() - load.resident_before)
    figures["resume seconds"].append(timed(lambda: load.saver.resume(load.tag)))
    load.check()


def _discard_cycles(load: Workload, options: Options, figures: Figures) -> None:
    figures["data bytes"].append(load.nbytes)
    for _ in measure.repeats(5 * options.repeats):
        free = measure.free_gpu_bytes()
        pause = timed(lambda: load.saver.pause(load.tag))
        figures["freed bytes"].append(measure.free_gpu_bytes() - free)
        resume = timed(lambda: load.saver.resume(load.tag))
        figures["pause seconds"].append(pause)
        figures["resume seconds"].append(resume)
        figures["cycle seconds"].append(pause + resume)
    load.change_all()  # Nothing was kept, but every byte has to be usable again.
    load.check()


def _launch(graph: torch.cuda.CUDAGraph, count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        graph.replay()
    return (time.perf_counter() - start) / count


BY_NAME: dict[str, Callable[..., None]] = {
    suite.__name__: suite
    for group in [
        (weights, discard, small, replay, allocation),
        (prepared, incompressible, disk, scale, trained),
    ]
    for suite in group
}
