"""One job's process: gets ready, waits for its turn, and sends each suite's figures back."""

import functools
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from benchmarks import contenders, raw, suites, workloads
from benchmarks.measure import Figures
from benchmarks.plan import SUITES, Job, Options
from benchmarks.reader import Reader

Step = Callable[[Options, Figures], object]


def main(connection: Connection) -> None:
    job, options = connection.recv()
    steps, facts = _get_ready(job)
    connection.send(facts)
    connection.recv()
    for name, step in steps.items():
        figures: Figures = defaultdict(list)
        try:
            step(options, figures)
        except Exception as error:
            traceback.print_exc()
            connection.send((name, None, f"{type(error).__name__}: {error}"))
        else:
            connection.send((name, dict(figures), None))


def _get_ready(job: Job) -> tuple[dict[str, Step], dict[str, str]]:
    """Everything that is not timed: imports, the CUDA context, the benchmark's own kernels."""
    if not torch.cuda.is_available():
        raise SystemExit(
            "There is no GPU. The suite that times nothing also runs over the tests' fake driver: "
            "python -m tests.fake_cuda python -m benchmarks --suites trained"
        )
    torch.cuda.set_device(0)
    facts = {"GPU": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    if any(SUITES[name].runs_torch_kernels for name in job.suites):
        workloads.warm_up("cuda")
        torch.cuda.empty_cache()
    if job.contender == "raw":
        return {name: raw.BY_NAME[name] for name in job.suites}, facts
    saver = contenders.load(job.contender)
    facts[job.contender.removesuffix("-retain")] = saver.version
    if job.suites == ("trainer",):
        from benchmarks import trainer

        return {"trainer": functools.partial(trainer.run, Reader())}, facts
    case = {"case": job.case} if job.case else {}
    steps: dict[str, Step] = {
        name: functools.partial(suites.BY_NAME[name], saver, **case) for name in job.suites
    }
    return steps, facts


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
