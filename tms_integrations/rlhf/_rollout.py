"""`Rollout`: the trainer's handle on its inference engines."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import torch

from tms_integrations._engines.client.protocol import Completion, EngineError, Tag
from tms_integrations._offload import Offloaded, state_of
from tms_integrations.rlhf import _lora, _requests, _sources
from tms_integrations.rlhf._fleet import Fleet
from tms_integrations.rlhf._options import Options, parse_tags
from tms_integrations.rlhf._replica import Replica, on_each
from tms_integrations.rlhf._roster import connect_all
from tms_integrations.rlhf._sources import Weights
from tms_integrations.rlhf._state import ReplicaState, RolloutError
from tms_integrations.rlhf._step import Step
from tms_integrations.rlhf._timing import StepTimes


class Rollout:
    """Drives one engine, or several replicas at once, through the steps of colocated training.

    Args:
        engines: An `sgl.Engine`, a `vllm.LLM`, either server's URL or an `EngineActor`'s handle,
            or a list of them. `None` on a rank of a sharded trainer that drives no engine, but
            has to make the same steps and pushes as the others.
        api_key: The servers' key.
        admin_api_key: SGLang's admin key, if it differs from `api_key`.
        timeout: Seconds to wait for a server or an actor to answer, and for requests to drain.
        in_flight: Whether running requests are waited for or aborted before a release or a push.
        bucket_size: How much travels at once: bytes, or text such as "512MiB".
        dtype: Cast floating-point weights to this on their way.
        transport: "auto" takes the first of "ipc", "nccl" and "disk" that works for each engine.
            With a `checkpoint_dir`, an engine on another host gets "disk".
        checkpoint_dir: For "disk": a folder that the engines see under the same path.
        strict: Make it an error, not a warning, if an engine has no use for a pushed tensor.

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
        transport: Literal["auto", "ipc", "nccl", "disk"] = "auto",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        strict: bool = False,
    ) -> None:
        options = Options.parse(
            timeout, in_flight, bucket_size, dtype, transport, checkpoint_dir, strict
        )
        self._replicas = connect_all(engines, options, api_key, admin_api_key)
        self._fleet = Fleet(self._replicas, options)
        self._last_step: StepTimes | None = None

    @property
    def states(self) -> tuple[ReplicaState, ...]:
        """Each replica's state, in the order of `engines`."""
        return self._fleet.states

    @property
    def last_step(self) -> StepTimes | None:
        """The `seconds` and `bytes` of each phase of the latest step. It prints as a table.

        It is None before the first step. After a failure it holds the phases that were begun.
        """
        return self._last_step

    @contextlib.contextmanager
    def step(
        self,
        weights: Weights | None = None,
        *,
        keep_weights: bool = False,
        trainer: Offloaded | None = None,
    ) -> Iterator[None]:
        """Give the GPU to the trainer for the block; then push `weights` and serve again.

        If the block raises, the engines stay released and the trainer active, and a later step
        continues from there. The ranks of a sharded trainer go through each phase together.

        Args:
            weights: A source as for `update_weights`, which is read when the block ends. Without
                it, call `update_weights` in the block.
            keep_weights: Back the engines' old weights up. Otherwise they are dropped, unless
                only an adapter is to be pushed. Shared weights are not released at all.
            trainer: What `offload()` returned. It is resumed for the block, and paused before the
                engines get back more than their weights.

        Returns:
            A context manager.

        Raises:
            RolloutError: A replica could not be released, updated or resumed, or another rank of
                the trainer has failed.
            OutOfMemoryError, BackupError: The trainer could not be resumed, or paused.
        """
        if weights is not None:
            _sources.check_source(weights)
        state = None if trainer is None else state_of(trainer)
        self._last_step = StepTimes()
        with Step(self._fleet, weights, keep_weights, state, self._last_step).around_block():
            yield

    def share_weights(self, model: torch.nn.Module) -> None:
        """Make the model's frozen parameters read-only views of an engine's weights.

        The GPU then holds the base once, and a step releases only the engine's KV cache and graphs
        and pushes only the LoRA adapter. The sharing ends when the model is freed.

        Args:
            model: The model, before or after peft has wrapped it. If it has no adapter and no
                frozen parameter, all are shared and frozen. It may be on the meta device or the
                CPU; all of it is then put on the current GPU.

        Raises:
            TypeError: `model` is no module.
            PausedMemoryError: The model is paused.
            RolloutError: Something cannot be shared, for the reason given. Nothing has changed.
        """
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"share_weights takes a module, not {type(model).__name__}")
        fleet = self._fleet
        with fleet.lock:
            fleet.raise_for("share_weights", fleet.refresh())
            try:
                _lora.share(model, self._replicas)
            except _lora.CannotShareError as error:
                raise RolloutError(f"cannot share the weights: {error}", {}, self.states) from None
            fleet.refresh()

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
            RolloutError: A replica could not be released, or its weights are shared.
        """
        chosen = parse_tags(tags)
        self._fleet.release(lambda _: chosen, keep_weights)

    def resume_memory_occupation(self, tags: Tag | Iterable[Tag] | None = None) -> None:
        """Bring back the memory of `tags`. An engine serves once it has all, and valid weights.

        Args:
            tags: "weights", "kv_cache", "cuda_graph", or several of them; by default, all.

        Raises:
            ValueError: A tag is unknown.
            RolloutError: A replica could not be resumed, or needs a push before it can serve.
        """
        chosen, fleet = parse_tags(tags), self._fleet
        with fleet.lock:
            fleet.resume("resume_memory_occupation", chosen, fleet.refresh())

    def update_weights(self, named_tensors: Weights) -> None:
        """Replace the engines' weights, and drop what they cached from the old ones.

        Engines are drained, and their weights resumed, as needed. Those that have nothing else
        released serve again afterwards.

        Args:
            named_tensors: A module, a state dict, (name, tensor) pairs or a function that returns
                one of these. The names are those of the model's checkpoint. A module may be
                wrapped. If it has a LoRA adapter and the engines have LoRA turned on, only the
                adapter is sent, and the base only to an engine that lacks it. Otherwise peft's
                adapters are merged on the way.

        Raises:
            TypeError, ValueError: The source is empty, or holds something that cannot be pushed.
            PausedMemoryError: A tensor is paused without a backup.
            RolloutError: A replica loaded none of the tensors, failed to load one, or is left with
                undefined parameters. It stays out of service.
        """
        _sources.check_source(named_tensors)
        fleet = self._fleet
        with fleet.lock, fleet.pushing("update_weights", named_tensors) as push:
            fleet.report("update_weights", push(fleet.refresh()))

    def generate(
        self, prompts: Iterable[Iterable[int]], *, max_new_tokens: int, n: int = 1, **sampling: Any
    ) -> list[Completion]:
        """Complete each list of token ids `n` times, spread over the replicas that are serving.

        Args:
            prompts: Lists, arrays or tensors of token ids.
            max_new_tokens: The most tokens that a completion may have.
            n: How many completions to sample for each prompt.
            **sampling: Passed to the engines: `temperature`, `top_p`, `ignore_eos` and so on.

        Returns:
            One flat list: the first prompt's `n` completions, then the second's, and so on.

        Raises:
            TypeError, ValueError: A prompt is empty or no list of token ids, or a count is wrong.
            RolloutError: No replica is serving, or one failed to answer.
        """
        batch = _requests.token_lists(prompts)
        request = _requests.request(max_new_tokens, n, sampling)
        if not self._replicas:
            raise ValueError("this Rollout was given no engine to generate with")
        if not batch:
            return []
        self._refresh_unless_busy()
        serving = [replica for replica in self._replicas if replica.state.serving]
        if not serving:
            refusal = EngineError("it takes no requests now")
            self._fleet.raise_for("generate", dict.fromkeys(range(len(self._replicas)), refusal))
        serving = serving[: len(batch)]
        shares: dict[int, list[Completion]] = {}

        def complete(replica: Replica) -> None:
            # Neighbours often share a prefix, so each replica gets a run of them.
            turn, turns = serving.index(replica), len(serving)
            share = batch[len(batch) * turn // turns : len(batch) * (turn + 1) // turns]
            labelled = dataclasses.replace(request, weights_version=replica.weights_version)
            replies = shares[turn] = replica.client.generate(share, labelled)
            if len(replies) != len(share) * request.n:
                raise EngineError(f"it gave {len(replies)} answers, not {len(share) * request.n}")

        self._fleet.raise_for("generate", on_each(serving, complete))
        return [completion for turn in sorted(shares) for completion in shares[turn]]

    def _refresh_unless_busy(self) -> None:
        """While another thread is in a call, that call keeps the states up to date."""
        if self._fleet.lock.acquire(blocking=False):
            try:
                failures = self._fleet.refresh()
            finally:
                self._fleet.lock.release()
            # A replica that was out of service already does not hold up the others.
            self._fleet.raise_for(
                "generate", {i: e for i, e in failures.items() if self.states[i].serving}
            )
