"""Pushes a model's adapter, and its base only to the replicas that lack it."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Sequence

import torch

from tms_integrations import _memory
from tms_integrations._base.log import logger, warn_once
from tms_integrations._engines.client.protocol import EngineError
from tms_integrations.rlhf import _sharding, _sources
from tms_integrations.rlhf._crew import Crew
from tms_integrations.rlhf._lora import bases
from tms_integrations.rlhf._lora.model import AdaptedModel, Pairs
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._push import Pusher, next_version
from tms_integrations.rlhf._replica import Recipients, Replica
from tms_integrations.rlhf._routes import Routes
from tms_integrations.rlhf._transports import ADAPTER_TRANSPORTS

_Failures = dict[int, Exception]


class AdapterPusher:
    """Every rank of the crew makes the same calls, inside `crew.together`."""

    def __init__(self, replicas: Sequence[Replica], options: Options, whole: Pusher) -> None:
        self._replicas = replicas
        self._whole = whole
        # An adapter travels in one bucket, and has its dtype already.
        self._options = dataclasses.replace(options, bucket_bytes=sys.maxsize, dtype=None)
        self._routes = Routes(self._options, ADAPTER_TRANSPORTS)
        # The engine's id for its weights, and the fingerprints of the base that they were equal to.
        self._matched: dict[Replica, tuple[str | None, list[int]]] = {}

    def plan(self, source: object, crew: Crew, failures: _Failures) -> AdaptedModel | str:
        """The source's model if every replica can take its adapter, and otherwise the reason.

        This changes no engine. One that does not answer is added to `failures`.
        """
        if not isinstance(source, torch.nn.Module):
            return "the weights are no module. Pass the model that peft has wrapped"
        model = AdaptedModel(source)
        if not model.layers:
            return "the weights have no LoRA adapter. Pass the model that peft has wrapped"
        live = Recipients(self._replicas, failures).live
        obstacle = _first(crew, model.obstacle_in([one.traits for one in live]))
        if obstacle is None:
            errors: _Failures = {}
            self._routes.choose(live, crew, errors)
            failures.update((i, errors[i]) for i in errors if not self._replicas[i].answers)
            reasons = (
                f"the adapter has no way to {self._replicas[index].name}: {error}"
                for index, error in errors.items()
                if index not in failures
            )
            obstacle = _first(crew, next(reasons, None))
        if obstacle and any(not (one.traits.adapter_obstacle or one.shared) for one in live):
            warn_once(f"an engine has LoRA turned on, but pushes are merged, because {obstacle}")
        return obstacle or model

    def push(
        self,
        model: AdaptedModel,
        crew: Crew,
        failures: _Failures,
        when_read: Callable[[], None] | None,
    ) -> int:
        """Adds the replicas' errors to `failures`, and returns the bytes that were sent.

        The adapter goes first, so that no engine serves a new base without it. If it is all that
        is sent, `when_read` is called just before the engines load it.
        """
        recipients, version = Recipients(self._replicas, failures), next_version(self._replicas)
        adapter = _adapter_of(model, crew)
        fingerprints = list(crew.share(bases.fingerprint(model.base)).values())
        lacking = self._lacking(model, fingerprints, recipients, failures)
        sends_base = any(crew.share(bool(lacking)).values())
        if sends_base:
            errors: _Failures = {}
            self._whole.routes.choose(list(lacking), crew, errors)
            for one, reason in lacking.items():
                if one.index in errors:
                    text = f"it needs the model's base, because {reason}; but {errors[one.index]}"
                    failures[one.index] = EngineError(text)

        pusher = Pusher(self._replicas, self._options, self._routes)
        pusher.push(adapter, crew, failures, when_read=None if sends_base else when_read)
        if sends_base:
            self._whole.push(model.base, crew, failures, only=list(lacking))

        def conclude(replica: Replica) -> None:
            if replica in lacking:
                replica.refresh()  # for the id of its new weights
            else:
                replica.commit(version)
            self._matched[replica] = replica.base_id, fingerprints

        recipients.attempt(conclude)
        return pusher.last_bytes + self._whole.last_bytes * sends_base

    def _lacking(
        self,
        model: AdaptedModel,
        fingerprints: list[int],
        recipients: Recipients,
        failures: _Failures,
    ) -> dict[Replica, str]:
        """The replicas that need the base, each with the reason."""
        lacking = {}

        def compare(replica: Replica) -> None:
            if replica.base_id and self._matched.get(replica) == (replica.base_id, fingerprints):
                return
            if reason := bases.difference(replica, model.base):
                replica.check_unshared(f"it cannot be given the model's base, although {reason}")
                logger.info("%s gets the model's base, because %s", replica.name, reason)
                lacking[replica] = reason

        for replica in recipients.live:  # in turn, because each reads the trainer's GPU memory
            Recipients([replica], failures).attempt(compare)
        return lacking


def _first(crew: Crew, reason: str | None) -> str | None:
    return next(filter(None, crew.share(reason).values()), None)


def _adapter_of(model: AdaptedModel, crew: Crew) -> Pairs:
    with contextlib.closing(_memory.Uploader()) as uploader:
        pairs = _sharding.agreed(model.active_tensors(), {}, crew)
        return list(model.adapter(dict(_sources.readable(pairs, {}, uploader))))
