"""Keeps this process's entry up to date, which `tms-integrations stats` shows."""

from tms_integrations._native import registry
from tms_integrations._neighbours import this_process
from tms_integrations._torch.gpus import gpu_uuid

_gpus: dict[int, str] = {}  # the UUID of each device on which a tag has been used


def publish(device: int | None = None) -> None:
    """Call after a transfer, and with its GPU's number after a region or a capture.

    This waits for no transfer, and writes nothing unless a figure has changed.
    """
    if device is not None and device not in _gpus:
        _gpus[device] = gpu_uuid(device)
    if not _gpus:
        return
    tags = [registry.tag_bytes(tag) for tag in registry.tag_names()]
    held = sum(tag.device_bytes - tag.cpu_bytes for tag in tags)
    released = sum(tag.size_bytes for tag in tags if tag.paused)
    this_process().publish(list(_gpus.values()), held, released)
