"""Starts every job's process at once, then gives the machine to one at a time."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from typing import Any

from benchmarks import environments
from benchmarks.plan import Job, Options
from benchmarks.results import Results

_PATIENCE_SECONDS = 600


class _WorkerError(Exception):
    """The process died or hung."""


class _Worker:
    def __init__(self, job: Job, options: Options) -> None:
        env = environments.for_job(job, options)
        self.job = job
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", str(theirs.fileno())],
                env=env,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
            )
        self.send((job, options))

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # The next receive() says how it ended.
            self._connection.send(message)

    def receive(self) -> Any:
        try:
            if not self._connection.poll(_PATIENCE_SECONDS):
                raise _WorkerError(f"no answer in {_PATIENCE_SECONDS} s")
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise _WorkerError(f"the process ended with code {self._process.wait()}") from None

    def stop(self) -> None:
        """Returns once its memory is free. Killing it skips the peers' slow clean-up at exit."""
        self._process.kill()
        self._process.wait()
        self._connection.close()


def run(
    jobs: Sequence[Job],
    options: Options,
    results: Results,
    *,
    when_ready: Callable[[], object],
    after_job: Callable[[], object],
) -> None:
    with ExitStack() as cleanup:
        start = time.perf_counter()
        started = []
        for job in jobs:
            try:
                started.append(_Worker(job, options))
                cleanup.callback(started[-1].stop)
            except environments.NotInstalledError as error:
                results.skipped[job.contender] = str(error)
        ready = [worker for worker in started if _gets_ready(worker, results)]
        _log(f"{len(ready)} processes ready", start)
        when_ready()
        for worker in ready:
            start = time.perf_counter()
            _take_turn(worker, results)
            _log(str(worker.job), start)
            after_job()


def _gets_ready(worker: _Worker, results: Results) -> bool:
    try:
        results.machine.update(worker.receive())
    except _WorkerError as error:
        results.failures[str(worker.job)] = str(error)
        worker.stop()
        return False
    return True


def _take_turn(worker: _Worker, results: Results) -> None:
    job = worker.job
    worker.send("go")
    try:
        for _ in job.suites:
            suite, figures, error = worker.receive()
            if error:
                results.failures[str(Job(job.contender, (suite,), job.case))] = error
            else:
                results.figures.setdefault(suite, {})[job.case or job.contender] = figures
    except _WorkerError as error:
        results.failures[str(job)] = str(error)
    worker.stop()


def _log(what: str, start: float) -> None:
    print(f"[{time.perf_counter() - start:5.1f} s] {what}", file=sys.stderr, flush=True)
