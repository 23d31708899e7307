"""A scheduler's target and draft models."""

from typing import Any

from sglang.srt.layers.radix_attention import RadixAttention

from tms_integrations._engines.plugin import parameters
from tms_integrations._engines.plugin.memory import WEIGHTS
from tms_integrations._engines.plugin.weights import Parameters, named_parameters


class SchedulerModels:
    def __init__(self, updater: Any) -> None:
        self._updater = updater

    def target(self) -> Any:
        return self._updater.tp_worker.model_runner.model

    def all_parameters(self, *, with_drafts: bool) -> Parameters:
        worker = self._updater.draft_worker
        runners = worker.weight_update_runners() if worker and with_drafts else []
        return named_parameters(self.target(), [runner.model for _, runner in runners])

    def replaceable(self) -> Parameters:
        return parameters.in_tag(WEIGHTS, parameters.replaceable(self.target(), RadixAttention))

    def allow_partial_update(self) -> None:
        """SGLang allows it anyway."""

    def partly_loaded(self) -> None:
        """SGLang loads in place, so the markers show every gap."""
