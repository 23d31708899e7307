"""The interface of a transport."""

from collections.abc import Collection, Sequence
from typing import Protocol

import torch

from tms_integrations._engines.client.protocol import Traits
from tms_integrations.rlhf._crew import Crew
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._replica import Recipients, Replica


class Transport(Protocol):
    """Carries pushes to some replicas: `prepare`, `open`, `add` for each tensor, `finish`, `close`.

    Every rank of a sharded trainer makes these calls, also if it has no replica for this transport.
    """

    def __init__(self, options: Options) -> None: ...

    def obstacle(self, traits: Traits) -> str | None:
        """Why an engine cannot take weights this way, and the remedy; or None if it can."""

    def prepare(self, replicas: Sequence[Replica], crew: Crew) -> dict[int, Exception]:
        """Try the way to each replica, unless it is known to work. Returns the errors by index.

        This releases nothing and changes no weight.
        """

    def open(self, recipients: Recipients, sizes: Sequence[int] | None) -> None:
        """Start a push. `sizes` has each tensor's bytes, if the source tells them in advance."""

    def add(self, name: str, tensor: torch.Tensor) -> None:
        """Copy `tensor` at once, because the source may reuse it for its next item."""

    def finish(self, names: Collection[str], version: int) -> None:
        """Deliver whatever is still waiting, and end the recipients' updates as `version`."""

    def wait(self) -> None:
        """Let the calls to engines that are still running end, before a push is cancelled."""

    def close(self, succeeded: bool) -> None:
        """Free what the push held. This is called even if `open` failed."""
