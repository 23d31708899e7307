"""Time pause and resume beside the peers that are installed, and check what comes back."""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path

import psutil

from benchmarks import plan, report, runner, targets
from benchmarks.results import Results


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a job failed or gave back wrong contents. A missed target is only reported."""
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        args.output.mkdir(parents=True, exist_ok=True)
        results = Results.load(args.redraw) if args.redraw else _run(args)
    except (OSError, ValueError, KeyError, subprocess.CalledProcessError) as error:
        parser.error(f"{type(error).__name__}: {error}")
    _save(results, args.output)
    print(report.markdown(results), flush=True)
    if "weights" in results.figures:
        from benchmarks import plot

        for name in ("comparison.svg", "comparison.png"):
            plot.draw(results, args.output / name)
    return 1 if results.failures or not results.figures else 0


def _run(args: argparse.Namespace) -> Results:
    jobs = plan.jobs(_names(args.suites, plan.SUITES), _names(args.contenders, plan.CONTENDERS))
    if not jobs:
        raise ValueError("none of these contenders takes part in these suites")
    results = Results(machine=_machine(args))
    with tempfile.TemporaryDirectory(prefix="tms-benchmark-", dir=args.folder) as folder:
        runner.run(
            jobs,
            plan.Options(args.repeats, args.shrink, folder, args.model),
            results,
            when_ready=lambda: args.before and subprocess.run(args.before, shell=True, check=True),
            after_job=lambda: _save(results, args.output),  # An interrupted run keeps its figures.
        )
    return results


def _save(results: Results, folder: Path) -> None:
    verdicts = [{**asdict(target), "met": target.met} for target in targets.evaluate(results)]
    results.save(folder / "results.json", verdicts)
    (folder / "results.md").write_text(report.markdown(results), encoding="utf-8")


def _machine(args: argparse.Namespace) -> dict[str, str]:
    facts = {
        "host": f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB",
        "Linux": platform.release(),
        "Python": platform.python_version(),
    }
    if args.shrink > 1:
        facts["sizes"] = f"divided by {args.shrink}; the targets are meant for the full sizes"
    return facts | {name: value for name, value in os.environ.items() if name.startswith("TMS_")}


def _names(typed: Sequence[str], known: Collection[str]) -> list[str]:
    names = " ".join(typed).replace(",", " ").lower().split()
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"{', '.join(unknown)}: choose from {', '.join(known)}")
    return names


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _parser() -> argparse.ArgumentParser:
    suites = "\n".join(f"  {name:15} {suite.title}" for name, suite in plan.SUITES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"suites:\n{suites}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, defaults = parser.add_argument, plan.Options()
    add("--suites", nargs="+", default=plan.DEFAULT_SUITES, help="default: all but trained")
    add(
        "--contenders",
        nargs="+",
        default=list(plan.CONTENDERS),
        help=f"of {', '.join(plan.CONTENDERS)} (default: all that are installed)",
    )
    add(
        "--output",
        type=_path,
        default=Path("build/benchmarks"),
        help="folder for the tables, the JSON and the plot (default: %(default)s)",
    )
    add(
        "--repeats",
        type=_positive,
        default=defaults.repeats,
        help="samples of each warm figure; slow steps get fewer (default: %(default)s)",
    )
    add("--shrink", type=_positive, default=1, help="divide every size by this, for a small GPU")
    add("--folder", type=_path, default="/var/tmp", help="the disk to time (default: %(default)s)")
    add("--model", default=defaults.model, help="name or folder for the suite trained")
    add(
        "--before",
        metavar="COMMAND",
        help="a shell command to run between start-up and timing, such as a wait for an idle GPU",
    )
    add("--redraw", type=_path, metavar="JSON", help="time nothing: report on an earlier run")
    return parser


if __name__ == "__main__":
    sys.exit(main())
