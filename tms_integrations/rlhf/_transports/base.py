"""The interface of a transport."""

from collections.abc import Collection, Sequence
from typing import Protocol

import torch

from tms_integrations._engines.client.protocol import Traits
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._replica import Recipients


class Transport(Protocol):
    """Carries pushes to some replicas: `open`, `add` for each tensor, `finish` and `close`."""

    def __init__(self, options: Options) -> None: ...

    def obstacle(self, traits: Traits) -> str | None:
        """Why an engine cannot take weights this way, and the remedy; or None if it can."""

    def open(self, recipients: Recipients, sizes: Sequence[int] | None) -> None:
        """Start a push. `sizes` has each tensor's bytes, if the source tells them in advance."""

    def add(self, name: str, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        """Copy `tensor` as `dtype` at once, because the source may reuse it for its next item."""

    def finish(self, names: Collection[str], version: int) -> None:
        """Deliver whatever is still waiting, and end the recipients' updates as `version`."""

    def close(self, succeeded: bool) -> None:
        """Free what the push held. This is called even if `open` failed."""
