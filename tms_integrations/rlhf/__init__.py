"""Release an engine's memory, train, push the new weights and resume, on SGLang or vLLM."""

from tms_integrations._engines.client.protocol import Completion, Tag
from tms_integrations.rlhf._ray import EngineActor
from tms_integrations.rlhf._rollout import Rollout
from tms_integrations.rlhf._state import ReplicaState, RolloutError

__all__ = ["Completion", "EngineActor", "ReplicaState", "Rollout", "RolloutError", "Tag"]
