"""What `rlhf` asks of an engine, and the plain data that passes between them.

Everything here can be pickled, because a client may live in a Ray actor.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch

from tms_integrations.errors import MemorySaverError

Tag = Literal["weights", "kv_cache", "cuda_graph"]
TAGS: tuple[Tag, ...] = ("weights", "kv_cache", "cuda_graph")
Keeping = Literal["always", "never", "on request"]


class EngineError(MemorySaverError):
    """An engine refused a call or did not answer. The message carries its own reason."""


@dataclass(frozen=True)
class Completion:
    """The tokens that an engine generated for one prompt, and the log-probability of each."""

    token_ids: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class Traits:
    """What an engine can do, given how it was started. An obstacle says why not, and the remedy."""

    keeps_weights: Keeping
    ranks: int = 1
    handle_per_tensor: bool = False
    found_asleep: bool = False
    release_obstacle: str | None = None
    ipc_obstacle: str | None = None
    disk_obstacle: str | None = None


class Entry(NamedTuple):
    """One contiguous tensor in a bucket, `offset` bytes from its start."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


class Handle(NamedTuple):
    """Lets another process open a bucket once: opening it counts its reference down."""

    memory: bytes
    nbytes: int
    offset: int
    counter_file: bytes
    counter_offset: int

    def rebuild_args(self, entry: Entry, device: int | str) -> tuple[Any, ...]:
        """The arguments with which torch's `rebuild_cuda_tensor` makes a view of `entry`."""
        strides = torch.empty(entry.shape, device="meta").stride()
        view = (torch.Tensor, entry.shape, strides, entry.offset // entry.dtype.itemsize)
        storage = (torch.storage.TypedStorage, entry.dtype, device, self.memory)
        counter = (self.counter_file, self.counter_offset)
        # No gradient, and no event to wait for: a bucket is complete before it is sent.
        return (*view, *storage, self.nbytes, self.offset, False, *counter, b"", False)


@dataclass(frozen=True)
class Bucket:
    """Tensors that lie in one exported buffer."""

    entries: Sequence[Entry]
    handles: Sequence[Sequence[Handle]]  # for each rank: one, or one for each entry
    gpu: str  # the UUID of the GPU that holds the buffer
    host_gpus: Sequence[str]  # the UUIDs of all this host's GPUs


class Client(Protocol):
    """One engine. Any call may be repeated after a failure, whatever the engine made of it."""

    def describe(self) -> Traits:
        """Called once, before anything else."""

    def drain(self, abort: bool) -> None:
        """Finish or abort the running requests, and admit none until `serve`."""

    def release(self, tags: Collection[Tag], keep_weights: bool) -> None: ...

    def resume(self, tags: Collection[Tag]) -> None:
        """Bring memory back without admitting requests."""

    def serve(self) -> None:
        """Bring back whatever is still released, and admit requests."""

    def begin_update(self) -> None: ...

    def load(self, bucket: Bucket) -> None: ...

    def end_update(self) -> None:
        """Make the new weights usable, and drop what was cached from the old ones."""

    def cancel_update(self) -> None:
        """Close an update that failed, so that the engine lets go of its buckets."""

    def reload(self, folder: str) -> None:
        """Replace the weights from safetensors files, and drop caches as `end_update` does."""

    def generate(
        self, prompts: list[list[int]], max_new_tokens: int, sampling: Mapping[str, Any]
    ) -> list[Completion]: ...
