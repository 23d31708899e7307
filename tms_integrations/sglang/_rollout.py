"""Runs the commands that `Rollout` sends to a scheduler."""

import base64
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.managers import io_struct
from sglang.srt.utils import MultiprocessingSerializer
from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions

from tms_integrations._engines.client.protocol import PROBE, Group
from tms_integrations._engines.plugin import adapters, questions
from tms_integrations._engines.plugin.failures import Failure, attempt
from tms_integrations._engines.plugin.weights import WeightState
from tms_integrations.sglang import _commands
from tms_integrations.sglang._adapter import Adapter
from tms_integrations.sglang._ranks import Ranks, own_rank
from tms_integrations.sglang._receiver import Receiver, require_success
from tms_integrations.sglang._releases import Features

if TYPE_CHECKING:
    from tms_integrations.sglang._lora import PushedAdapter


class Commands:
    """The reply to a command is only a flag, so an answer or a failure goes into the report."""

    def __init__(
        self, adapter: Adapter, ranks: Ranks, features: Features, logger: logging.Logger
    ) -> None:
        self._adapter = adapter
        self._ranks = ranks
        self._features = features
        self._logger = logger
        self._failure: str | None = None
        self._answers: dict[str, Any] = {}  # by ticket, since several clients may ask at once
        self._paused = False
        self._pushed_adapter: PushedAdapter | None = None
        self._receiver: Receiver | None = None

    def report(self) -> dict[str, Any]:
        return {
            "dp_rank": self._adapter.dp_rank,
            "rank": own_rank(),
            "paused": self._paused,
            "command_failure": self._failure,
            "answers": dict(self._answers),
            "lora": self._lora_limits(),
        }

    def run(self, original: Callable[..., Any], scheduler: Any, request: Any) -> Any:
        """The hook, which leaves any other request to SGLang."""
        if not _commands.is_command(request.server_args):
            return original(scheduler, request)
        result = attempt(lambda: self._run(*_commands.decode(request.server_args)))
        self._failure = str(result) if isinstance(result, Failure) else None
        if self._failure:
            self._logger.error("tms-integrations could not follow Rollout: %s", self._failure)
        worked = self._ranks.first(self._failure) is None
        return io_struct.SetInternalStateReqOutput(updated=worked, **self._features.command_reply)

    def _run(self, name: str, arguments: dict[str, Any]) -> None:
        getattr(self, f"_on_{name}")(**arguments)

    def _lora_limits(self) -> dict[str, Any] | None:
        if not self._ranks.scheduler.enable_lora:
            return None
        from tms_integrations.sglang._lora import served_targets

        manager = self._updater.tp_worker.model_runner.lora_manager
        return {"max_rank": manager.max_lora_rank, "targets": served_targets(manager)}

    @property
    def _state(self) -> WeightState:
        return self._adapter.memory.require_weights()

    @property
    def _updater(self) -> Any:
        return self._features.updater(self._ranks.scheduler)

    def _on_note_pause(self, paused: bool) -> None:
        """A server without /ready tells nobody that it holds requests back."""
        self._paused = paused

    def _on_begin_push(self) -> None:
        self._abandon_push()
        self._state.begin_push()

    def _on_end_push(self) -> None:
        """This takes the place of end_weight_update where SGLang has no sessions."""
        if self._state.in_push and self._state.resident:
            self._state.before_finish()
            self._state.update_finished()

    def _on_commit_push(self, version: int) -> None:
        self._state.commit_push(version)
        self._adapter.memory.publish()

    def _on_abandon_push(self) -> None:
        self._abandon_push()
        self._adapter.memory.publish()

    def _abandon_push(self) -> None:
        if not self._features.has_sessions:
            self._on_end_push()
        elif self._updater._session is not None and self._state.resident:
            self._state.load_failed()  # Whoever opened it did not get to the end.
            self._updater.end_weight_update(io_struct.EndWeightUpdateReqInput())
        self._state.abandon_push()

    def _on_answer(self, ticket: str, question: dict[str, Any], ranks: int) -> None:
        self._answers[ticket] = questions.answer(question, self._state, self._place_among(ranks))

    def _on_forget(self, ticket: str) -> None:
        self._answers.pop(ticket, None)

    def _on_set_adapter(
        self, name: str, config: dict[str, Any], source: dict[str, Any], ranks: int
    ) -> None:
        from tms_integrations.sglang._lora import PushedAdapter

        tensors = adapters.read(source, self._place_among(ranks))
        self._pushed_adapter = self._pushed_adapter or PushedAdapter(self._ranks.scheduler)
        with self._state.replacing_adapter(name):
            self._pushed_adapter.replace(name, config, tensors)

    def _on_remove_adapter(self) -> None:
        if self._pushed_adapter:
            with self._state.replacing_adapter(None):
                self._pushed_adapter.remove()

    def _on_try_bucket(self, payloads: list[str]) -> None:
        monkey_patch_torch_reductions()
        bucket = MultiprocessingSerializer.deserialize(self._own(payloads))
        (entry,) = bucket["metadata"]
        if bytes(bucket["flattened_tensor"][entry.start_idx : entry.end_idx].tolist()) != PROBE:
            raise RuntimeError("the bucket does not hold what the trainer wrote into it")

    def _on_load(self, payloads: list[str], fields: dict[str, Any]) -> None:
        """SGLang's front end refuses tensors for several replicas, but its handler takes them."""
        copies = [self._own(payloads)] * torch.distributed.get_world_size()
        request = io_struct.UpdateWeightsFromTensorReqInput(
            serialized_named_tensors=copies, **fields
        )
        require_success(self._updater.update_weights_from_tensor(request))

    def _on_join(self, group: dict[str, Any], backend: str, timeout: float) -> None:
        if not self._ranks.all_take_part():
            raise RuntimeError(
                "the ranks cannot join a group together while the pipeline is running requests. "
                "Try again when it is idle"
            )
        if self._receiver:
            self._receiver.leave()
            self._receiver = None
        place = self._place_among(group["size"] - 1)
        # The trainer is rank 0, and SGLang adds the tensor-parallel rank to this offset.
        offset = 1 + place - self._ranks.scheduler.tp_group.rank_in_group
        self._receiver = Receiver(self._updater, Group(**group), timeout)
        self._receiver.join(offset, backend)

    def _on_receive(self, fields: dict[str, Any]) -> None:
        if self._receiver is None or self._receiver.group.name != fields["group_name"]:
            raise RuntimeError("this rank is not in the trainer's group; another may have joined")
        self._receiver.receive(io_struct.UpdateWeightsFromDistributedReqInput(**fields))

    def _own(self, payloads: list[str]) -> bytes:
        return base64.b64decode(payloads[self._place_among(len(payloads))])

    def _place_among(self, count: int) -> int:
        """This rank's index among `count` ranks, which are those of one replica or of all."""
        per_replica = torch.distributed.get_world_size()
        return own_rank() + (self._adapter.dp_rank * per_replica if count > per_replica else 0)
