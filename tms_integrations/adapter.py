"""One interface for code that runs both with and without the memory saver."""

from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from tms_integrations import _checks
from tms_integrations._native import logger
from tms_integrations.saver import Stats, TorchMemorySaver

__all__ = ["TorchMemorySaverAdapter"]


class TorchMemorySaverAdapter(TorchMemorySaver):
    """The process's saver, or with `create(enable=False)` the same methods doing nothing."""

    @staticmethod
    def create(enable: bool) -> "TorchMemorySaverAdapter":
        return TorchMemorySaverAdapter() if _checks.switch("enable", enable) else _NoOpAdapter()


class _NoOpAdapter(TorchMemorySaverAdapter):
    # Plain attributes, so that setting them does not reach the real saver.
    enabled = False
    hook_mode = "torch"
    memory_margin_bytes = 0
    retain_cpu_backup = False

    def _block(self, *args: Any, **kwargs: Any) -> Any:
        return nullcontext()

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        return None

    def _finished(self, *args: Any, **kwargs: Any) -> "Future[None]":
        future: Future[None] = Future()
        future.set_result(None)
        return future

    region = disable = guard = configure_subprocess = _block
    pause = resume = graph_pool = get_cpu_backup = _nothing
    prepare = resume_async = _finished

    def cuda_graph(
        self,
        cuda_graph: torch.cuda.CUDAGraph,
        pool: Any = None,
        stream: torch.cuda.Stream | None = None,
        capture_error_mode: str = "global",
        *args: Any,
        **kwargs: Any,
    ) -> AbstractContextManager[None]:
        """The caller will replay the graph, so it is still captured, into ordinary memory."""
        if not isinstance(cuda_graph, torch.cuda.CUDAGraph):
            return nullcontext()
        return torch.cuda.graph(cuda_graph, pool, stream, capture_error_mode)

    def stats(self) -> Stats:
        return Stats({})

    def check_validity(self, caller_name: str) -> None:
        logger.warning(
            "%s will save no memory, because the memory saver is off. Turn it on with "
            "TorchMemorySaverAdapter.create(enable=True), or an engine's --enable-memory-saver",
            caller_name,
        )
