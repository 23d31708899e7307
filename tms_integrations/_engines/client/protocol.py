"""What `rlhf` asks of an engine, and the plain data that passes between them.

Everything here can be pickled, because a client may live in a Ray actor.
"""

from __future__ import annotations

import math
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from tms_integrations._base.errors import MemorySaverError

if TYPE_CHECKING:
    import socket

    import torch

Tag = Literal["weights", "kv_cache", "cuda_graph"]
TAGS: tuple[Tag, ...] = ("weights", "kv_cache", "cuda_graph")
FinishReason = Literal["stop", "length", "abort"]
PROBE = bytes(range(256))  # what the ranks read when a transport is tried


class EngineError(MemorySaverError):
    """An engine refused a call or did not answer. The message carries its own reason."""


class NoAnswerError(EngineError):
    """An engine could not be reached, or did not answer in time. The call may still take effect."""


class NotAllowedError(EngineError):
    """A server refused the key, so the call had no effect."""


@dataclass(frozen=True)
class Completion:
    """What an engine generated for one prompt. Only the first two fields count in `==`.

    Attributes:
        token_ids: The new tokens. An aborted request has those that it got to.
        logprobs: The log-probability of each.
        finish_reason: "stop" at a stop token, "length" at `max_new_tokens`, or "abort".
        weights_version: Which push made the weights: 0 before any, then 1, 2 and so on.
    """

    token_ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason = field(default="length", compare=False)
    weights_version: int = field(default=0, compare=False)


def version_in(label: object, default: int) -> int:
    """The number in an engine's own label for its weights, which `Client.commit` sets."""
    return int(label) if isinstance(label, str) and label.isdecimal() else default


@dataclass(frozen=True)
class Request:
    """What `Client.generate` is asked for, apart from the prompts."""

    max_new_tokens: int
    n: int
    sampling: Mapping[str, Any]
    weights_version: int  # for completions that the engine does not label


@dataclass(frozen=True)
class WeightsStatus:
    """What the plugin knows of the weights, over all of an engine's ranks."""

    version: int
    undefined: frozenset[str]  # the engine's names for the parameters
    half_updated: bool
    adapter: str | None = None  # the name of the pushed adapter that requests get
    shared: bool = False  # another process has mapped the weights
    base_id: str | None = None  # changes whenever the weights do; None while they are not valid

    @classmethod
    def of(cls, reports: Sequence[Mapping[str, Any]]) -> WeightsStatus:
        base_ids = [report["base_id"] for report in reports]
        return cls(
            version=max(int(report["version"]) for report in reports),
            undefined=frozenset(name for report in reports for name in report["undefined"]),
            half_updated=any(report["half_updated"] for report in reports),
            adapter=next((report["adapter"] for report in reports if report["adapter"]), None),
            shared=any(report["shared"] for report in reports),
            base_id=" ".join(base_ids) if all(base_ids) else None,
        )


@dataclass(frozen=True)
class Outcome:
    """What a push did, over all of an engine's ranks."""

    loaded_any: bool
    unused: frozenset[str]  # pushed names that no rank loaded
    not_repeated: frozenset[str]  # names that a failed push loaded, and that this one lacks
    undefined: frozenset[str]
    failure: str | None

    @classmethod
    def of(cls, reports: Sequence[Mapping[str, Any]]) -> Outcome:
        pushes = [report["push"] for report in reports]
        if not all(pushes):
            raise EngineError("another client changed the weights during the push")
        return cls(
            loaded_any=any(push["loaded"] for push in pushes),
            unused=frozenset.intersection(*(frozenset(push["unused"]) for push in pushes)),
            not_repeated=frozenset(name for push in pushes for name in push["not_repeated"]),
            undefined=WeightsStatus.of(reports).undefined,
            failure=next((push["failure"] for push in pushes if push["failure"]), None),
        )


@dataclass(frozen=True)
class Status:
    """An engine's state. Without the plugin, only `admitting` is known."""

    admitting: bool
    released: frozenset[Tag] = frozenset()
    weights: WeightsStatus | None = None
    size_bytes: int | None = None  # all that a release frees, over all ranks


@dataclass(frozen=True)
class Traits:
    """What an engine can do. An obstacle is None, or the reason why it cannot and the remedy."""

    ranks: int = 1  # the workers that this client drives, in all data-parallel replicas
    gpus: tuple[str, ...] = ()  # the UUID of each rank's GPU; empty if the engine does not tell
    handle_per_tensor: bool = False
    verifies: bool = False  # our plugin is in the engine
    keep_obstacle: str | None = None
    release_obstacle: str | None = None
    ipc_obstacle: str | None = None
    nccl_obstacle: str | None = None
    disk_obstacle: str | None = None
    sender: type[Sender] | None = None  # the trainer's end of this engine's NCCL update
    adapter_obstacle: str | None = "the engine does not take adapters"
    max_adapter_rank: int = 0
    # The last parts of the checkpoint's names for the layers that may have an adapter, such as
    # "q_proj". None if the engine does not tell.
    adapter_targets: frozenset[str] | None = None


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
    """Tensors that lie in an exported buffer. Each rank may be given a buffer of its own."""

    entries: Sequence[Entry]
    handles: Sequence[Sequence[Handle]]  # for each rank: one, or one for each entry
    # These two serve only for an engine that does not tell its ranks' GPUs.
    gpu: str  # the UUID of the GPU that holds the buffer
    host_gpus: Sequence[str]  # the UUIDs of all this host's GPUs


@dataclass(frozen=True)
class Adapter:
    """A whole LoRA adapter, for every rank. Each field can be written as JSON.

    It is plain LoRA: all layers have the rank `r`, and `lora_alpha` equals `r`, because the scaling
    is in the tensors. These have the names of peft's files, such as
    "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight".
    """

    name: str  # never used twice
    config: dict[str, Any]  # as in peft's adapter_config.json; `target_modules` is a list
    source: dict[str, Any]  # a rank gets the tensors by giving this to `plugin.adapters.read`

    @classmethod
    def of(cls, shapes: Mapping[str, Sequence[int]], source: dict[str, Any]) -> Adapter:
        """`shapes` are those of the tensors in `source`."""
        layers = {name: name.rpartition(".lora_") for name in shapes}
        rank = next(shapes[name][0] for name in shapes if "A" in layers[name][2])
        config = {
            "peft_type": "LORA",
            "r": rank,
            "lora_alpha": rank,
            "target_modules": sorted({layer.rpartition(".")[2] for layer, *_ in layers.values()}),
        }
        return cls(f"tms-{uuid.uuid4().hex}", config, source)


@dataclass(frozen=True)
class Group:
    """The NCCL group of the trainer, which is its rank 0, and all the ranks of one engine."""

    address: str
    port: int
    size: int
    name: str


class Sender(Protocol):
    """The trainer's end of a `Group`. It needs torch, but no engine has to be installed."""

    def __init__(self, listener: socket.socket, group: Group, device: torch.device, timeout: float):
        """Take over `listener`, which is bound to the group's address. This does not wait."""

    def connect(self) -> None:
        """Wait for the ranks, while `Client.join` runs in another thread."""

    def send(self, entries: Sequence[Entry], buffer: torch.Tensor) -> None:
        """Broadcast the entries of a byte buffer, while `Client.receive` runs in another thread.

        It returns once the buffer may be written again. Like `connect`, it raises EngineError if
        that takes longer than the timeout, or if `close` is called meanwhile.
        """

    def close(self) -> None:
        """End the group without waiting for anyone. Any thread may call this, also repeatedly."""


class Client(Protocol):
    """One engine. A call that failed may have taken effect, and may be repeated either way."""

    def describe(self) -> Traits:
        """Called before anything else, and again while the plugin has not told the GPUs."""

    def status(self) -> Status: ...

    def drain(self, abort: bool) -> None:
        """Finish or abort the running requests, and admit none until `serve`."""

    def release(self, tags: Collection[Tag], keep_weights: bool) -> None: ...

    def resume(self, tags: Collection[Tag]) -> None:
        """Bring memory back without admitting requests."""

    def serve(self) -> None:
        """Bring back whatever is still released, and admit requests."""

    def begin_update(self) -> None: ...

    def try_bucket(self, bucket: Bucket) -> None:
        """Have each rank open its handles as `load` would, read them and close them.

        The bucket has one entry, which holds `PROBE`. This changes no weight and needs no update to
        be open. It raises EngineError, with the ranks and their causes, if any reads something
        else. It needs the plugin.
        """

    def load(self, bucket: Bucket) -> None:
        """Each rank opens its handles on its own GPU, and so makes no context on another."""

    def join(self, group: Group) -> None:
        """Have all ranks join `group`, in place of any earlier one. No update is open."""

    def receive(self, group: Group, entries: Sequence[Entry]) -> None:
        """Do what `load` does, with the entries that the group's `Sender` broadcasts."""

    def end_update(self) -> Outcome | None:
        """Finish the update, and drop what was cached from the old weights.

        Returns None if the engine cannot verify a push.
        """

    def reload(self, folder: str) -> Outcome | None:
        """A whole update, from safetensors files. It ends as `end_update` does."""

    def set_adapter(self, adapter: Adapter | None) -> None:
        """Put `adapter` in place of the one that was pushed before. None only removes that one.

        From then on, every request that names no adapter gets this one, whoever sends it, and
        nothing that was cached under the old one is used. The adapter lasts through any release.
        The engine is drained and has its weights, but its KV cache may be released. The weights
        count as half-updated until `commit`.

        It raises EngineError if any rank fails, or would leave a tensor unused. It needs the
        plugin.
        """

    def ask_ranks(self, question: dict[str, Any]) -> list[Any]:
        """What `plugin.questions.answer` returns on each rank, in the order of `Traits.gpus`.

        Both can be written as JSON, and may take 200 kB. The engine may be serving. It raises
        EngineError, with the cause, if any rank raises. It needs the plugin.
        """

    def commit(self, version: int) -> None:
        """Declare the update that has just ended valid, and any change of the adapter."""

    def cancel_update(self) -> None:
        """Close an update that failed, so that the engine lets go of its buckets."""

    def generate(self, prompts: list[list[int]], request: Request) -> list[Completion]:
        """The first prompt's `request.n` completions, then the second's, and so on."""
