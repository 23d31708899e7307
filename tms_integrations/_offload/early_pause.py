"""Runs a trainer's whole pause on another thread, while the caller waits for something else."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch


class EarlyPause:
    """Nothing may use the trainer between `start` and `finish`."""

    def __init__(self) -> None:
        self._thread: ThreadPoolExecutor | None = None
        self._paused = False

    def start(self, pause: Callable[[], bool], on_gpu: bool) -> None:
        """`pause` returns whether it has paused anything."""
        self._thread, self._paused = ThreadPoolExecutor(1, "tms-pause"), False
        self._thread.submit(self._run, pause, torch.cuda.current_stream() if on_gpu else None)

    def finish(self) -> bool:
        """Whether anything was paused. The caller meets a failure when it tries again itself."""
        if self._thread is None:
            return False
        try:
            self._thread.shutdown()
        finally:
            self._thread.shutdown()  # after Ctrl-C too, because its handler may use the trainer
            self._thread = None
        return self._paused

    def _run(self, pause: Callable[[], bool], stream: torch.cuda.Stream | None) -> None:
        with contextlib.suppress(Exception):
            if stream is not None:
                torch.cuda.set_device(stream.device)  # so that no context is made on the first GPU
                torch.cuda.set_stream(stream)
            self._paused = pause()
