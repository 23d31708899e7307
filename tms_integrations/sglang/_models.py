"""A scheduler's target and draft models."""

from collections.abc import Sequence
from typing import Any

from sglang.srt.layers.radix_attention import RadixAttention

from tms_integrations._engines.plugin import parameters
from tms_integrations._engines.plugin.memory import WEIGHTS
from tms_integrations._engines.plugin.weights import Parameters, named_parameters


class SchedulerModels:
    def __init__(self, updater: Any, drafts: Sequence[Any]) -> None:
        """`drafts` holds the draft models' runners."""
        self._updater = updater
        self._drafts = drafts

    def target(self) -> Any:
        return self._updater.tp_worker.model_runner.model

    def all_parameters(self, *, with_drafts: bool) -> Parameters:
        drafts = [runner.model for runner in self._drafts if with_drafts]
        return named_parameters(self.target(), drafts)

    def replaceable(self) -> Parameters:
        return parameters.in_tag(WEIGHTS, parameters.replaceable(self.target(), RadixAttention))

    def allow_partial_update(self) -> None:
        """SGLang allows it anyway."""

    def partly_loaded(self) -> None:
        """SGLang loads in place, so the markers show every gap."""
