"""Runs a trainer's whole pause on another thread, while the caller waits for something else."""

import time
from collections.abc import Callable

import torch

from tms_integrations import _memory

# The pause starts this late, so that the caller can first send its request to the engines. Once the
# pause runs, the caller has to wait for the GIL after each system call.
_HEAD_START_SECONDS = 0.005


class EarlyPause:
    """Nothing may use the trainer between `start` and `finish`."""

    def __init__(self) -> None:
        self._job: _memory.Job | None = None
        self._paused = False

    def start(self, pause: Callable[[], bool], on_gpu: bool) -> None:
        """`pause` returns whether it has paused anything."""
        stream = torch.cuda.current_stream() if on_gpu else None

        def work() -> None:
            time.sleep(_HEAD_START_SECONDS)
            if stream is not None:
                torch.cuda.set_device(stream.device)  # so that no context is made on the first GPU
                torch.cuda.set_stream(stream)
            self._paused = pause()

        self._paused = False
        job = self._job = _memory.Job(work)
        job.start()

    def finish(self) -> bool:
        """Whether anything was paused. The caller meets a failure when it tries again itself."""
        job = self._job
        if job is None:
            return False
        try:
            while not (job.abandon() or job.wait()):
                pass
        finally:
            job.settle()  # after Ctrl-C too, because whoever catches it may use the trainer
            self._job = None
        return self._paused
