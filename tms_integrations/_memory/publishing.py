"""Keeps this process's notice up to date, which `tms-integrations stats` shows."""

import threading

import torch

from tms_integrations._base.log import logger
from tms_integrations._memory import interrupts
from tms_integrations._native import preload, registry
from tms_integrations._neighbours import this_process
from tms_integrations._torch import allocator
from tms_integrations._torch.gpus import gpu_uuid

_devices: set[int] = set()  # on which a tag has been used
_outdated: set[bool] = set()  # a flag, which is set and cleared in single steps
_lock = threading.RLock()


def publish(device: int | None = None) -> None:
    """Call after a tag's figures have changed, with its GPU's number if it may have grown.

    This never fails and never waits. If another thread is publishing, or the call that a signal
    handler has interrupted, then that one publishes again.
    """
    if device is not None:
        _devices.add(device)
    _outdated.add(True)
    while _outdated and not interrupts.holds(_lock):
        try:
            if not _lock.acquire(blocking=False):
                return
            _outdated.clear()
            _write()
        except Exception as error:
            logger.debug("could not update this process's notice: %s", str(error))
        finally:
            if interrupts.holds(_lock):
                _lock.release()


def _write() -> None:
    if not _devices and preload.whole_process() and torch.cuda.is_initialized():
        every = range(torch.cuda.device_count())
        _devices.update(one for one in every if allocator.counters(one).reserved_bytes)
    if _devices:
        tags = [registry.tag_bytes(tag) for tag in registry.tag_names()]
        held = sum(tag.device_bytes - tag.cpu_bytes for tag in tags)
        released = sum(tag.size_bytes for tag in tags if tag.paused)
        this_process().publish(map(gpu_uuid, _devices.copy()), held, released)
