"""What `rlhf` asks of an engine, and the plain data that passes between them.

Everything here can be pickled, because a client may live in a Ray actor.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from tms_integrations._base.errors import MemorySaverError

if TYPE_CHECKING:
    import torch

Tag = Literal["weights", "kv_cache", "cuda_graph"]
TAGS: tuple[Tag, ...] = ("weights", "kv_cache", "cuda_graph")


class EngineError(MemorySaverError):
    """An engine refused a call or did not answer. The message carries its own reason."""


@dataclass(frozen=True)
class Completion:
    """The tokens that an engine generated for one prompt, and the log-probability of each."""

    token_ids: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class Traits:
    """What an engine can do. An obstacle is None, or the reason why it cannot and the remedy."""

    ranks: int = 1
    handle_per_tensor: bool = False
    found_asleep: bool = False
    always_keeps: bool = False  # it backs up released weights even when asked not to
    keep_obstacle: str | None = None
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
        return math.prod(self.shape) * self.dtype.itemsize


class Handle(NamedTuple):
    """Lets another process open a bucket. Each handle has to be opened exactly once."""

    memory: bytes
    nbytes: int
    offset: int
    counter_file: bytes
    counter_offset: int


@dataclass(frozen=True)
class Bucket:
    """Tensors that lie in one exported buffer."""

    entries: Sequence[Entry]
    handles: Sequence[Sequence[Handle]]  # for each rank: one, or one for each entry
    gpu: str  # the UUID of the GPU that holds the buffer
    host_gpus: Sequence[str]  # the UUIDs of all this host's GPUs


class Client(Protocol):
    """One engine. A call that failed may have taken effect, and may be repeated either way."""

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
