"""Writes one push as safetensors files, for engines that CUDA IPC cannot reach."""

from __future__ import annotations

import importlib.util
import shutil
import uuid
from pathlib import Path

import torch


def check_can_write(parent: Path) -> None:
    if importlib.util.find_spec("safetensors") is None:
        raise ImportError("pushing weights through a checkpoint needs: pip install safetensors")
    parent.mkdir(parents=True, exist_ok=True)


class Checkpoint:
    """A folder of its own under `parent`. One shard at a time waits in host memory."""

    def __init__(self, parent: Path, shard_bytes: int) -> None:
        # A new name each time, so that no file system's cache can serve an earlier push.
        self.folder = parent / f"weights-{uuid.uuid4().hex}"
        self.folder.mkdir()
        self._shard_bytes = shard_bytes
        self._shard: dict[str, torch.Tensor] = {}
        self._used = 0
        self._files = 0

    def add(self, name: str, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        nbytes = tensor.numel() * dtype.itemsize
        if self._used + nbytes > self._shard_bytes:
            self.flush()
        self._shard[name] = torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor)
        self._used += nbytes

    def flush(self) -> None:
        from safetensors.torch import save_file

        if not self._shard:
            return
        self._files += 1
        path = self.folder / f"model-{self._files:05}.safetensors"
        save_file(self._shard, path, metadata={"format": "pt"})
        # safetensors ignores the umask, and the server may run as another user.
        path.chmod(self.folder.stat().st_mode & 0o666)
        self._shard, self._used = {}, 0

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
