"""`Rollout`: the trainer's handle on its inference engines."""

import contextlib
import operator
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import torch

from tms_integrations._engines.client.protocol import TAGS, Completion, EngineError, Tag
from tms_integrations.rlhf import _sources
from tms_integrations.rlhf._options import Options, parse_tags
from tms_integrations.rlhf._push import Pusher
from tms_integrations.rlhf._replica import Replica, on_each
from tms_integrations.rlhf._roster import connect_all
from tms_integrations.rlhf._sources import Weights
from tms_integrations.rlhf._state import ReplicaState, RolloutError, note_states, report


class Rollout:
    """Drives one engine, or several replicas at once, through the steps of colocated training.

    Args:
        engines: An `sgl.Engine`, a `vllm.LLM`, either server's URL or an `EngineActor`'s handle,
            or a list of them. `None` on a trainer rank that drives no engine, but has to take
            part in gathering DTensors.
        api_key: The servers' key.
        admin_api_key: SGLang's admin key, if it differs from `api_key`.
        timeout: Seconds to wait for a server or an actor to answer, and for requests to drain.
        in_flight: Whether running requests are waited for or aborted before a release or a push.
        bucket_size: How much travels at once: bytes, or text such as "512MiB".
        dtype: Cast floating-point weights to this on their way.
        transport: "auto" is CUDA IPC for engines on this host, and "disk" for the others.
        checkpoint_dir: For "disk": a folder that the engines see under the same path.

    Raises:
        TypeError: `engines` holds something that is no engine.
        ValueError: An option or a URL is not valid, or an engine is given twice.
        RolloutError: An engine cannot be reached.
    """

    def __init__(
        self,
        engines: Any,
        *,
        api_key: str | None = None,
        admin_api_key: str | None = None,
        timeout: float = 600,
        in_flight: Literal["wait", "abort"] = "wait",
        bucket_size: int | str = "512MiB",
        dtype: torch.dtype | None = None,
        transport: Literal["auto", "ipc", "disk"] = "auto",
        checkpoint_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        options = Options.parse(timeout, in_flight, bucket_size, dtype, transport, checkpoint_dir)
        self._replicas = connect_all(engines, options, api_key, admin_api_key)
        self._pusher = Pusher(self._replicas, options)
        self._lock = threading.RLock()

    @property
    def states(self) -> tuple[ReplicaState, ...]:
        """Each replica's state, in the order of `engines`."""
        return tuple(replica.state for replica in self._replicas)

    @contextlib.contextmanager
    def step(self, weights: Weights | None = None, *, keep_weights: bool = False) -> Iterator[None]:
        """Give the GPU to the trainer for the block; then push `weights` and serve again.

        If the block raises, the engines stay released, and a later step continues from there.

        Args:
            weights: A source as for `update_weights`, which is read when the block ends. Without
                it, call `update_weights` in the block.
            keep_weights: Back the engines' old weights up. Otherwise they are dropped.

        Returns:
            A context manager.

        Raises:
            RolloutError: A replica could not be released, updated or resumed.
        """
        if weights is not None:
            _sources.check_source(weights)
        self._check("step", self._pusher.check_can_push)
        self.release_memory_occupation(keep_weights=keep_weights)
        with self._noting_states():
            yield
        with self._lock:
            failures = {} if weights is None else self._push(weights)
            ready = [replica for replica in self._replicas if replica.index not in failures]
            failures |= on_each(ready, lambda replica: replica.resume(TAGS))
            self._report("step", failures)

    def release_memory_occupation(
        self, tags: Tag | Iterable[Tag] | None = None, *, keep_weights: bool | None = None
    ) -> None:
        """Drain the engines, then free the memory of `tags`; by default, of all.

        Args:
            tags: "weights", "kv_cache", "cuda_graph", or several of them.
            keep_weights: None keeps the weights where an engine can. True fails where it cannot.
                False makes no backup of weights that are about to be overwritten.

        Raises:
            ValueError: A tag is unknown.
            RolloutError: A replica could not be released.
        """
        chosen, action = parse_tags(tags), "release_memory_occupation"
        keep = keep_weights is None or keep_weights
        with self._lock:
            self._check(action, lambda replica: replica.check_can_release(chosen, keep_weights))
            self._report(action, on_each(self._replicas, lambda r: r.release(chosen, keep)))

    def resume_memory_occupation(self, tags: Tag | Iterable[Tag] | None = None) -> None:
        """Bring back the memory of `tags`. An engine serves once it has all, and valid weights.

        Args:
            tags: "weights", "kv_cache", "cuda_graph", or several of them; by default, all.

        Raises:
            ValueError: A tag is unknown.
            RolloutError: A replica could not be resumed, or needs a push before it can serve.
        """
        chosen = parse_tags(tags)
        with self._lock:
            failures = on_each(self._replicas, lambda replica: replica.resume(chosen))
            self._report("resume_memory_occupation", failures)

    def update_weights(self, named_tensors: Weights) -> None:
        """Replace the engines' weights, and drop what they cached from the old ones.

        Engines are drained, and their weights resumed, as needed. Those that have nothing else
        released serve again afterwards.

        Args:
            named_tensors: A module, a state dict, (name, tensor) pairs or a function that returns
                one of these. The names are those of the model's checkpoint.

        Raises:
            TypeError, ValueError: The source is empty, or holds something that cannot be pushed.
            PausedMemoryError: A tensor is paused without a backup.
            RolloutError: A replica did not take the weights.
        """
        _sources.check_source(named_tensors)
        with self._lock:
            self._check("update_weights", self._pusher.check_can_push)
            self._report("update_weights", self._push(named_tensors))

    def generate(
        self, prompts: Iterable[Iterable[int]], *, max_new_tokens: int, **sampling: Any
    ) -> list[Completion]:
        """Complete each list of token ids once, spread over the replicas that are serving.

        Args:
            prompts: Lists, arrays or tensors of token ids.
            max_new_tokens: The most tokens that a completion may have.
            **sampling: Passed to the engines: `temperature`, `top_p`, `ignore_eos` and so on.

        Returns:
            One completion for each prompt, in their order.

        Raises:
            TypeError, ValueError: A prompt is empty, or is not a list of token ids.
            RolloutError: No replica is serving, or one failed to answer.
        """
        batch = _token_lists(prompts)
        if sampling.get("n", 1) != 1:
            raise ValueError("n must be 1: repeat a prompt to sample it several times")
        if not self._replicas:
            raise ValueError("this Rollout was given no engine to generate with")
        serving = [replica for replica in self._replicas if replica.state.serving]
        if not serving:
            refusal = EngineError("it takes no requests now")
            self._report("generate", dict.fromkeys(range(len(self._replicas)), refusal))
        serving = serving[: len(batch)]
        completions: list[Any] = [None] * len(batch)

        def complete(replica: Replica) -> None:
            # Neighbours often share a prefix, so each replica gets a run of them.
            turn, turns = serving.index(replica), len(serving)
            share = slice(len(batch) * turn // turns, len(batch) * (turn + 1) // turns)
            replies = replica.client.generate(batch[share], max_new_tokens, sampling)
            if len(replies) != len(batch[share]):
                raise EngineError(f"it gave {len(replies)} answers to {len(batch[share])} prompts")
            completions[share] = replies

        self._report("generate", on_each(serving, complete))
        return completions

    def _push(self, weights: Weights) -> dict[int, Exception]:
        with self._noting_states():
            return self._pusher.push(weights)

    def _check(self, action: str, check: Callable[[Replica], None]) -> None:
        """Refuse before any replica has changed."""
        self._report(action, on_each(self._replicas, check))

    def _report(self, action: str, failures: dict[int, Exception]) -> None:
        report(action, failures, [replica.name for replica in self._replicas], self.states)

    @contextlib.contextmanager
    def _noting_states(self) -> Iterator[None]:
        try:
            yield
        except RolloutError:
            raise
        except BaseException as error:
            note_states(error, self.states)
            raise


def _token_lists(prompts: Iterable[Any]) -> list[list[int]]:
    try:
        rows: Sequence[Any] = [p.tolist() if hasattr(p, "tolist") else p for p in prompts]
        batch = [[operator.index(token) for token in row] for row in rows]
    except TypeError:
        raise TypeError("prompts are lists of token ids, such as [[1, 2, 3], [4, 5]]") from None
    if not all(batch):
        raise ValueError("a prompt holds no token")
    return batch
