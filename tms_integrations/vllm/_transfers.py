"""A worker's end of `Rollout`'s transports: the trial of CUDA IPC, and NCCL's failures."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.multiprocessing import reductions

from tms_integrations._base.errors import MemorySaverError
from tms_integrations._engines.client.protocol import PROBE

_DEVICE_ARGUMENT = 6  # of `rebuild_cuda_tensor`
_POLL_SECONDS = 1.0
_CONNECT_SECONDS = 10


def index_of(worker: Any) -> int:
    """The worker's number among those of all data-parallel replicas."""
    parallel = worker.vllm_config.parallel_config
    return int(parallel.data_parallel_index * parallel.world_size + worker.rank)


def own_part(worker: Any, update_info: Any) -> Any:
    return update_info[index_of(worker)] if isinstance(update_info, list) else update_info


def try_bucket(worker: Any, update_info: Any) -> None:
    # vLLM's own parser refuses pickled handles unless the user has allowed them.
    info = worker.weight_transfer_engine.parse_update_info(own_part(worker, update_info))
    ((*arguments,),) = info.ipc_handles[0].values()
    arguments[_DEVICE_ARGUMENT] = torch.cuda.current_device()
    read = reductions.rebuild_cuda_tensor(*arguments).to("cpu", copy=True)  # type: ignore[no-untyped-call]
    if bytes(read.view(torch.uint8).flatten().tolist()) != PROBE:
        raise MemorySaverError("the memory behind the handle does not hold what the trainer wrote")


def check_reachable(address: str, port: int) -> None:
    """vLLM would go on trying for five minutes, and serve nothing meanwhile."""
    try:
        socket.create_connection((address, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise MemorySaverError(
            f"this worker cannot reach the trainer at {address}, port {port}: {error}"
        ) from None


def leave_group(engine: Any) -> None:
    """End the transfer engine's NCCL group, if it has one."""
    if (communicator := getattr(engine, "model_update_group", None)) is not None:
        engine.model_update_group = None
        communicator.destroy()


@contextmanager
def receiving(engine: Any, model: Any, count: int) -> Iterator[None]:
    """Put this around the receipt of `count` tensors by NCCL, so that no worker waits for ever.

    A broadcast needs every rank. So a worker whose loader fails receives the rest before it raises,
    and one whose trainer has gone ends the group.
    """
    load: Callable[..., Any] = model.load_weights
    errors: list[Exception] = []
    finished, lost = threading.Event(), threading.Event()
    communicator = engine.model_update_group

    def watch() -> None:
        try:
            while not finished.wait(_POLL_SECONDS):
                communicator.group.store.check(["any"])
        except torch.distributed.DistError:
            if not finished.is_set():
                lost.set()
                leave_group(engine)

    def raise_if_lost() -> None:
        if lost.is_set():
            watcher.join()
            raise MemorySaverError("the trainer left the NCCL group in the middle of a bucket")

    def load_one(weights: Any) -> None:
        nonlocal count
        count -= 1
        try:
            if not errors:
                load(weights)
        except Exception as error:
            errors.append(error)
        raise_if_lost()
        if errors and not count:
            raise errors.pop()

    watcher = threading.Thread(target=watch, name="tms-nccl-watch", daemon=True)
    watcher.start()
    model.load_weights = load_one
    try:
        yield
    finally:
        model.load_weights = load
        try:
            # The trainer ends the group when it hears of an error, so no broadcast may be left.
            torch.cuda.current_stream().synchronize()
        finally:
            finished.set()
    raise_if_lost()
