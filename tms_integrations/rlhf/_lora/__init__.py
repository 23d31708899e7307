"""LoRA training: pushing only the adapter, and sharing the base with an engine."""

from tms_integrations.rlhf._lora.errors import CannotShareError
from tms_integrations.rlhf._lora.model import AdaptedModel
from tms_integrations.rlhf._lora.push import AdapterPusher
from tms_integrations.rlhf._lora.sharing import share

__all__ = ["AdaptedModel", "AdapterPusher", "CannotShareError", "share"]
