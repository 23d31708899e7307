"""Sends weights as safetensors files, in a folder that the engines see under the same path."""

from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from tms_integrations._engines.client.protocol import Traits
from tms_integrations.rlhf._crew import Crew
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._replica import Recipients, Replica
from tms_integrations.rlhf._transports.folders import PushFolder

NO_FOLDER = "pass checkpoint_dir, a folder that the engine sees under the same path"


class DiskTransport:
    """Each push gets a folder of its own. One shard at a time waits in host memory."""

    def __init__(self, options: Options) -> None:
        self._folder = PushFolder(options.checkpoint_dir or Path())
        self._options = options

    def obstacle(self, traits: Traits) -> str | None:
        return traits.disk_obstacle or (None if self._options.checkpoint_dir else NO_FOLDER)

    def prepare(self, replicas: Sequence[Replica], crew: Crew) -> dict[int, Exception]:
        return {}  # No engine can read a file without loading it.

    def open(self, recipients: Recipients, sizes: Sequence[int] | None) -> None:
        self._recipients = recipients
        self._shard: dict[str, torch.Tensor] = {}
        self._used = self._files = 0
        if recipients.live:
            self._folder.create()

    def add(self, name: str, tensor: torch.Tensor) -> None:
        if not self._recipients.live:
            return
        dtype = self._options.dtype_for(tensor)
        nbytes = tensor.numel() * dtype.itemsize
        if self._used + nbytes > self._options.bucket_bytes:
            self._write_shard()
        self._shard[name] = torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor)
        self._used += nbytes

    def finish(self, names: Collection[str], version: int) -> None:
        self._write_shard()
        self._recipients.attempt(
            lambda replica: replica.reload(str(self._folder.path), names, version)
        )

    def _write_shard(self) -> None:
        if self._shard:
            self._files += 1
            self._write(f"model-{self._files:05}", self._shard)
            self._shard, self._used = {}, 0

    def _write(self, stem: str, tensors: dict[str, torch.Tensor]) -> str:
        """Returns the file's path."""
        from safetensors.torch import save_file

        path = self._folder.path / f"{stem}.safetensors"
        save_file(tensors, path, metadata={"format": "pt"})
        # safetensors ignores the umask, and the server may run as another user.
        path.chmod(self._folder.path.stat().st_mode & 0o666)
        return str(path)

    def wait(self) -> None:
        pass

    def close(self, succeeded: bool) -> None:
        self._shard = {}
        self._folder.remove()
