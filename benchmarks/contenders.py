"""The memory savers, behind the three verbs that they have in common."""

from contextlib import AbstractContextManager
from importlib.metadata import version
from typing import Any, Literal

Keep = Literal["host", "disk", "none"]


class Saver:
    """Ours or upstream's: the two spell these calls alike."""

    device = "cuda"

    def __init__(self, api: Any, version: str) -> None:
        self.api = api
        self.version = version

    def region(self, tag: str, keep: Keep) -> AbstractContextManager[object]:
        region: AbstractContextManager[object] = self.api.region(
            tag=tag, enable_cpu_backup=keep == "host", enable_disk_backup=keep == "disk"
        )
        return region

    def pause(self, tag: str) -> None:
        self.api.pause(tag)

    def resume(self, tag: str) -> None:
        self.api.resume(tag)


class VllmSaver(Saver):
    """``sleep`` takes every tag with it, so a kept tag is timed while it is the only one."""

    def __init__(self) -> None:
        from vllm.device_allocator.cumem import CuMemAllocator

        allocator = CuMemAllocator.get_instance()
        if type(allocator) is not CuMemAllocator:
            raise RuntimeError(f"vLLM's allocator has been replaced by {type(allocator)}")
        super().__init__(allocator, version("vllm"))
        self._keep: dict[str, Keep] = {}

    def region(self, tag: str, keep: Keep) -> AbstractContextManager[object]:
        self._keep[tag] = keep
        region: AbstractContextManager[object] = self.api.use_memory_pool(tag)
        return region

    def pause(self, tag: str) -> None:
        if self._keep[tag] == "host":
            self.api.sleep(offload_tags=(tag,))
        else:
            self.api.discard(tag)

    def resume(self, tag: str) -> None:
        self.api.wake_up([tag])


def load(contender: str) -> Saver:
    if contender == "ours":
        import tms_integrations

        return Saver(tms_integrations.torch_memory_saver, tms_integrations.__version__)
    if contender == "vllm":
        return VllmSaver()
    from torch_memory_saver import torch_memory_saver

    return Saver(torch_memory_saver, version("torch_memory_saver"))
