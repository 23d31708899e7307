"""How deep an engine is to sleep by the clock, and how deep it can."""

import logging
import math
from collections.abc import Callable

from tms_integrations import settings
from tms_integrations._native import checkpoint
from tms_integrations._neighbours import Depth

_RETRY_SECONDS = 60.0
_SHARING_SECONDS = 0.25  # between checks of whether a trainer still shares the weights
_PARTS = {Depth.NO_CACHE: "KV cache", Depth.NO_WEIGHTS: "weights", Depth.NO_CONTEXT: "CUDA context"}


class Limits:
    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._idle_times = {
            Depth.NO_WEIGHTS: settings.IDLE_SLEEP.get(),
            Depth.NO_CONTEXT: settings.IDLE_RELEASE_CONTEXT.get(),
        }
        # Each depth whose last release failed, and the time until which it is not tried again.
        self._barred: dict[Depth, float] = {}
        self.shares_weights: Callable[[], bool] = lambda: False
        self._next_sharing_check = math.inf  # Only a release that met shared weights sets it.

    def check_context(self, ranks: int, obstacle: str | None) -> None:
        """Rule out a release of the context, unless the user wants it and nothing is in the way."""
        if self._idle_times[Depth.NO_CONTEXT] is None:
            self._barred[Depth.NO_CONTEXT] = math.inf
            return
        if ranks > 1:
            obstacle = "its ranks share memory through NCCL, which the driver cannot restore"
        if obstacle := obstacle or checkpoint.obstacle():
            self.failed(Depth.NO_CONTEXT, obstacle, math.inf)

    def due(self, depth: Depth, idle_seconds: float) -> Depth:
        """Where an engine that is at `depth` goes next, after so long without work."""
        deeper = Depth.NO_WEIGHTS if depth < Depth.NO_WEIGHTS else Depth.NO_CONTEXT
        limit = self._idle_times[deeper]
        return deeper if limit is not None and idle_seconds >= limit else depth

    def deepest(self, now: float) -> Depth:
        barred = [depth for depth, until in self._barred.items() if now < until]
        return Depth(min(barred) - 1) if barred else Depth.NO_CONTEXT

    def before_release_of_weights(self, now: float) -> None:
        """Note whether the weights are shared, in case the release fails."""
        self._next_sharing_check = now if self.shares_weights() else math.inf

    def follow_sharing(self, now: float) -> None:
        """If a release failed on shared weights, allow the next one when the sharing ends."""
        if now >= self._next_sharing_check and Depth.NO_WEIGHTS in self._barred:
            shared = self.shares_weights()
            self._next_sharing_check = now + _SHARING_SECONDS if shared else math.inf
            self._barred[Depth.NO_WEIGHTS] = now + _RETRY_SECONDS if shared else now

    def failed(self, depth: Depth, reason: str, now: float) -> None:
        """Leave `depth` alone for a while. Only the first of a run of failures is logged."""
        if depth not in self._barred:
            message = "tms-integrations: the idle engine keeps its %s: %s"
            self._logger.warning(message, _PARTS[depth], reason)
        self._barred[depth] = now + _RETRY_SECONDS

    def reached(self, depth: Depth) -> None:
        self._barred.pop(depth, None)
