"""One interface for code that runs both with and without the memory saver."""

import functools
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from tms_integrations._base import arguments
from tms_integrations._base.log import logger
from tms_integrations.saver import Stats, TorchMemorySaver

__all__ = ["TorchMemorySaverAdapter"]


class TorchMemorySaverAdapter(TorchMemorySaver):
    """The process's saver, or with `create(enable=False)` the same methods doing nothing."""

    @staticmethod
    def create(enable: bool) -> "TorchMemorySaverAdapter":
        """Return the real adapter, or the no-op one.

        Args:
            enable: A bool, or text such as "true" or "0". The no-op adapter loads no native code
                and starts no CUDA. Its `cuda_graph` still captures, into ordinary memory.

        Raises:
            ValueError, TypeError: `enable` means neither on nor off.
        """
        return TorchMemorySaverAdapter() if arguments.switch("enable", enable) else _NoOpAdapter()


def _stand_in(method: Callable[..., Any], result: Callable[[], Any] = lambda: None) -> Any:
    """Does nothing, but refuses a call that would break once the saver is turned on."""
    signature = inspect.signature(method)

    @functools.wraps(method, updated=())  # without the marks that keep torch.compile out
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        signature.bind(*args, **kwargs)
        return result()

    return stand_in


def _finished() -> "Future[None]":
    future: Future[None] = Future()
    future.set_result(None)
    return future


class _NoOpAdapter(TorchMemorySaverAdapter):
    # Plain attributes, so that setting them does not reach the real saver.
    enabled = False
    hook_mode = "torch"
    memory_margin_bytes = 0
    retain_cpu_backup = False

    region = _stand_in(TorchMemorySaver.region, nullcontext)
    disable = _stand_in(TorchMemorySaver.disable, nullcontext)
    guard = _stand_in(TorchMemorySaver.guard, nullcontext)
    configure_subprocess = _stand_in(TorchMemorySaver.configure_subprocess, nullcontext)
    pause = _stand_in(TorchMemorySaver.pause)
    resume = _stand_in(TorchMemorySaver.resume)
    graph_pool = _stand_in(TorchMemorySaver.graph_pool)
    get_cpu_backup = _stand_in(TorchMemorySaver.get_cpu_backup)
    prepare = _stand_in(TorchMemorySaver.prepare, _finished)
    resume_async = _stand_in(TorchMemorySaver.resume_async, _finished)

    def cuda_graph(
        self,
        cuda_graph: torch.cuda.CUDAGraph,
        pool: Any = None,
        stream: torch.cuda.Stream | None = None,
        capture_error_mode: str = "global",
        tag: str = "cuda_graph",
        enable_cpu_backup: bool = False,
        *,
        check_input_liveness: bool = False,
    ) -> AbstractContextManager[None]:
        """The caller will replay the graph, so it is still captured, into ordinary memory."""
        if not isinstance(cuda_graph, torch.cuda.CUDAGraph):
            return nullcontext()
        return torch.cuda.graph(cuda_graph, pool, stream, capture_error_mode)

    def stats(self, *, largest: int = 0) -> Stats:
        return Stats({})

    def check_validity(self, caller_name: str) -> None:
        logger.warning(
            "%s will save no memory, because the memory saver is off. Turn it on with "
            "TorchMemorySaverAdapter.create(enable=True), or an engine's --enable-memory-saver",
            caller_name,
        )
