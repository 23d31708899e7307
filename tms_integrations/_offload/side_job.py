"""Does part of a pause on another thread, while the caller goes on with something else."""

from collections.abc import Callable

import torch

from tms_integrations import _memory


class SideJob:
    """Errors are dropped: the caller does the same work again later, and meets them then.

    The work must not enter a region, which takes the pools' lock. A signal handler may interrupt
    code that holds that lock and then wait for the work, and the two would deadlock.
    """

    def __init__(self) -> None:
        self._job: _memory.Job | None = None
        self._result = False

    def start(self, work: Callable[[], bool | None], on_gpu: bool) -> None:
        """`work` runs on the caller's GPU and stream."""
        self.finish()
        stream = torch.cuda.current_stream() if on_gpu else None

        def run() -> None:
            if stream is not None:
                use_stream(stream)
            self._result = bool(work())

        self._result = False
        job = self._job = _memory.Job(run)
        job.start()

    def finish(self) -> bool:
        """Wait for the work, unless it has not begun. Returns whether it gave a true result."""
        job = self._job
        if job is None:
            return False
        try:
            while not (job.abandon() or job.wait()):
                pass
        finally:
            job.settle()  # after Ctrl-C too, because whoever catches it may use the trainer
            self._job = None
        return self._result


def use_stream(stream: torch.cuda.Stream) -> None:
    """For a new thread. The device is set first, so that no context is made on the first GPU."""
    torch.cuda.set_device(stream.device)
    torch.cuda.set_stream(stream)
