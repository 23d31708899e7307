"""Decides when an engine releases its memory, and when it takes it back."""

import contextlib
import enum
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic

from tms_integrations import settings
from tms_integrations._base.errors import MemorySaverError
from tms_integrations._base.units import format_seconds
from tms_integrations._engines.plugin import metrics
from tms_integrations._engines.plugin.failures import Failure
from tms_integrations._engines.plugin.idle import footprint
from tms_integrations._engines.plugin.idle.footprint import Footprint, depths_between
from tms_integrations._engines.plugin.idle.limits import Limits
from tms_integrations._engines.plugin.idle.requests import Admit, HeldRequests, R, Refuse
from tms_integrations._native import nvml
from tms_integrations._neighbours import Change, Depth, Need, Turns

POLL_SECONDS = 0.005
"""The longest that a loop may block between polls. A neighbour's request waits for as long."""

_QUEUE_SECONDS = 0.002  # between looks at the queue, for a loop that never blocks
_WAKE_RETRY_SECONDS = 0.25
_START_REPORT_SECONDS = 30.0
_START_BYTES = 1 << 30  # for a rank's context, which an engine does not count in its share
_STATES = {
    Depth.NO_CACHE: "KV cache released",
    Depth.NO_WEIGHTS: "asleep",
    Depth.NO_CONTEXT: "context released",
}


class Step(enum.Enum):
    """What the plugin does next, on all ranks or on none. It then calls `Idler.done`."""

    RELEASE_CACHE = "release the KV cache"
    RELEASE_WEIGHTS = "release the weights"  # with a backup, and all else that is still resident
    RELEASE_CONTEXT = "release the CUDA context"
    RESTORE_CONTEXT = "restore the CUDA context"
    WAKE = "wake"  # Resume all that the first two released, without waiting for memory.


_DEPTH_AFTER = {
    Step.RELEASE_CACHE: Depth.NO_CACHE,
    Step.RELEASE_WEIGHTS: Depth.NO_WEIGHTS,
    Step.RELEASE_CONTEXT: Depth.NO_CONTEXT,
    Step.RESTORE_CONTEXT: Depth.NO_WEIGHTS,
    Step.WAKE: Depth.AWAKE,
}


class Idler(Generic[R]):
    """One replica's state. Use it from one thread. Only `start` and `room_for_*` wait.

    Attributes:
        depth: How much the idler has had the engine release.
    """

    def __init__(self, name: str, worker: str, logger: logging.Logger) -> None:
        """`name` is what neighbours and `stats` call the engine, and `worker` labels metrics."""
        self.depth = Depth.AWAKE
        self._worker = worker
        self._logger = logger
        self._limits = Limits(logger)
        self._timeout = settings.RESUME_TIMEOUT.get()
        with _explained():
            self._turns = Turns(name)
        self._held: HeldRequests[R] = HeldRequests()
        self._totals: Counter[str] = Counter()
        self._ranks: Sequence[Footprint] = ()
        self._step: Step | None = None  # the one that the plugin is carrying out
        self._has_turn = False  # from when the room is secured until the requests are admitted
        self._asked = Depth.AWAKE
        self._asleep_by_request = False
        self._idle_since: float | None = None  # None while the engine has requests
        self._next_attempt = 0.0
        self._wake_failure: Failure | None = None
        self._published: object = None

    def start(self, shares: Iterable[tuple[str, float]]) -> None:
        """Wait for room to start in. No neighbour takes or frees memory from then until `ready`.

        `shares` has a GPU's UUID for each rank, and the part of that GPU's memory which the rank
        wants. Once the neighbours have given all that they can, the engine starts with less.
        """
        wanted: Counter[str] = Counter()
        for uuid, share in shares:
            with _explained():
                total = nvml.gpu_memory(gpu := nvml.bare_uuid(uuid)).total
            wanted[gpu] += math.ceil(share * total) + _START_BYTES
        self._turns.describe(gpus=sorted(wanted))
        needs = {gpu: Need(0, nbytes) for gpu, nbytes in wanted.items()}
        while not self._wait_for_turn(needs, "start", _START_REPORT_SECONDS):
            self._logger.warning("tms-integrations waits to start: %s", self._turns.obstacle)

    def spared_bytes(self, uuid: str) -> int:
        """After `start`: how much more of a GPU would be free if the engine had wanted it all."""
        with _explained():
            return self._turns.spared_bytes(nvml.bare_uuid(uuid))

    def ready(
        self,
        ranks: Sequence[Footprint],
        *,
        keeps_context: str | None = None,
        shares_weights: Callable[[], bool] = lambda: False,
    ) -> None:
        """Call once the engine can serve. `keeps_context` is the plugin's reason, if it has one.

        `shares_weights` says whether a trainer holds the weights. A busy engine is never asked.
        """
        self._limits.shares_weights = shares_weights
        self._ranks = [Footprint(*rank) for rank in ranks]
        self._idle_since = time.monotonic()
        self._limits.check_context(len(ranks), keeps_context)
        self._end_change()

    @property
    def serves(self) -> bool:
        """Whether a request would go straight to the engine. If not, answer probes without it."""
        return self._is_resident() and not self._held and self._asked == Depth.AWAKE

    def hold(self, request: R, *, control: bool = False) -> bool:
        """Show the idler a request that needs the GPU. After True, `poll` will hand it back.

        Health probes and metrics do not come here. A `control` request, such as a part of a weight
        update, is held only while memory is released, and not merely because a neighbour waits.
        """
        if self.serves or (control and self._is_resident() and not self._has_turn):
            self._idle_since = None
            return False
        if not self._held and self._idle_since is not None:
            self._idle_since = time.monotonic()  # Neighbours now ask others before this engine.
        self._held.add(request)
        return True

    def drop(self, matches: Callable[[R], bool]) -> list[R]:
        """Take held requests back, such as those that a client has aborted."""
        return self._held.drop(matches)

    def poll(
        self, *, busy: bool, asleep_by_request: bool = False
    ) -> Step | Admit[R] | Refuse[R] | None:
        """What to do now. Call it in every round of the loop, and again at once after a result.

        Args:
            busy: The engine cannot release memory now. That holds from when a request has passed
                `hold` or was admitted until it has ended, and during a probe or a weight update.
            asleep_by_request: Someone has asked for a release, and has not resumed all of it. The
                idler then leaves the memory alone, even what it had released itself before.
        """
        if self._step is not None:
            return None
        now = time.monotonic()
        self._asleep_by_request = asleep_by_request
        if asleep_by_request:
            self.depth = Depth.AWAKE
        if not busy:
            if self._idle_since is None:
                self._idle_since = now
            self._limits.follow_sharing(now)
        deepest = self._deepest(now)
        self._asked = min(self._turns.asked(), deepest)
        action = self._decide(now, busy, deepest)
        if isinstance(action, Step):
            self._step = action
        elif not self._held:
            self._turns.leave_queue()
            self._wake_failure = None
        self._publish(deepest)
        return action

    def done(self, failure: Failure | None = None, ranks: Sequence[Footprint] = ()) -> None:
        """Report the end of the last step, with the ranks' footprints if they may have changed.

        After a failure, the engine has to be as it was before the step.

        Raises:
            MemorySaverError: The context could not be restored, so the engine has to end.
        """
        step, self._step = self._step, None
        assert step is not None, "no step was under way"
        self._ranks = [Footprint(*rank) for rank in ranks] or self._ranks
        if failure is None:
            self.depth = _DEPTH_AFTER[step]
        if step is Step.RESTORE_CONTEXT:
            if failure is not None:
                self.close()
                raise MemorySaverError(
                    f"the CUDA context is lost, so the engine has to be started again: {failure}"
                )
            return  # The turn goes on, for the wake.
        if step is Step.WAKE:
            self._woke(failure)
            self._turns.leave_queue()  # After a failure too, or it would keep the others waiting.
        else:
            self._released(step, failure)
        self._end_change()

    def put_off(self) -> None:
        """Call in place of `done` if a release was not begun, because a rank is still busy."""
        self._step = None
        self._end_change()

    @contextlib.contextmanager
    def room_for_resume(self, *, cache: bool, weights: bool) -> Iterator[None]:
        """Put this around a resume that someone has asked for, of the parts that are named.

        Raises:
            OutOfMemoryError: The engine's turn did not come within TMS_RESUME_TIMEOUT.
        """
        depths = [Depth.NO_CACHE] * cache + [Depth.NO_WEIGHTS] * weights
        needs = footprint.needs(self._ranks, depths)
        # The resume itself waits for memory that others hold, as it does without an idler.
        with self._turn({gpu: Need(0, need.wanted) for gpu, need in needs.items()}):
            yield
            self._idle_since = None

    @contextlib.contextmanager
    def room_for_restore(self) -> Iterator[None]:
        """Put this around a restore of the context that no wake follows.

        That is how a release that someone asks for takes over from the deepest idle sleep.

        Raises:
            OutOfMemoryError: There was no room within TMS_RESUME_TIMEOUT.
        """
        needs = footprint.needs(self._ranks, [Depth.NO_CONTEXT])
        with self._turn({gpu: Need(need.wanted, need.wanted) for gpu, need in needs.items()}):
            yield
            self.depth = Depth.NO_WEIGHTS

    def report(self) -> dict[str, Any]:
        """Plain data. `metrics.publish` takes it under the key "idle" of a worker's report."""
        since, totals = self._idle_since, self._totals + self._held.totals
        counts = ("wakes", "sleeps", "evictions", "waited_requests", "refused_requests")
        return {
            "worker": self._worker,
            "state": self._state(),
            "depth": int(self.depth),
            "idle_seconds": 0.0 if since is None else time.monotonic() - since,
            "waiting_requests": len(self._held),
            "wait_seconds": self._held.wait_seconds,
            **{name: totals[name] for name in counts},
        }

    def close(self) -> None:
        """Leave the neighbours. The end of the process does that too."""
        self._turns.close()

    def _is_resident(self) -> bool:
        return self.depth == Depth.AWAKE and self._step is None

    def _deepest(self, now: float) -> Depth:
        return Depth.AWAKE if self._asleep_by_request else self._limits.deepest(now)

    def _decide(self, now: float, busy: bool, deepest: Depth) -> Step | Admit[R] | Refuse[R] | None:
        if self.depth == Depth.AWAKE:
            # Those that a wake was for are served first, whoever has asked for the room since.
            woken, self._has_turn = self._has_turn, False
            if self._held and (woken or self._asked == Depth.AWAKE):
                self._idle_since = None
                return self._held.admit()
        elif self._has_turn:
            return Step.WAKE

        if self._held and (failure := self._wake_failure):
            patience = self._timeout if failure.kind == "OutOfMemoryError" else 0.0
            if self._held.longest_wait() >= patience:
                return self._held.refuse(f"The engine could not wake: {failure}", patience)

        goal = max(self._asked, min(self._due(now), deepest))
        if (goal > self.depth or self._held) and now >= self._next_attempt:
            self._next_attempt = now + _QUEUE_SECONDS
            if goal > self.depth and not busy and self._turns.begin_release():
                return self._release_towards(goal)
            if self._held and self.depth > Depth.AWAKE and self._take_turn():
                return Step.RESTORE_CONTEXT if self.depth == Depth.NO_CONTEXT else Step.WAKE
            if self._held and self._held.longest_wait() >= self._timeout:
                return self._held.refuse(self._cause(), self._timeout)
        return None

    def _due(self, now: float) -> Depth:
        """The depth that the time without work calls for."""
        if self._idle_since is None or self._held:
            return Depth.AWAKE
        return self._limits.due(self.depth, now - self._idle_since)

    def _release_towards(self, goal: Depth) -> Step:
        if self._asked > self.depth:
            askers = " and ".join(map(str, self._turns.askers))
            self._logger.info("tms-integrations gives way to %s", askers)
        if self.depth == Depth.NO_WEIGHTS:
            return Step.RELEASE_CONTEXT
        if goal == Depth.NO_CACHE:
            return Step.RELEASE_CACHE
        self._limits.before_release_of_weights(time.monotonic())
        return Step.RELEASE_WEIGHTS

    def _released(self, step: Step, failure: Failure | None) -> None:
        self._next_attempt = 0.0
        if failure is not None:
            self._limits.failed(_DEPTH_AFTER[step], failure.message, time.monotonic())
        else:
            self._limits.reached(self.depth)
            self._totals["evictions" if self._asked >= self.depth else "sleeps"] += 1

    def _take_turn(self) -> bool:
        needs = footprint.needs(self._ranks, depths_between(Depth.AWAKE, self.depth))
        if self._wake_failure is not None:  # The footprints were too small, so ask for everything.
            needs = {gpu: Need(need.least, 1 << 62) for gpu, need in needs.items()}
        self._has_turn = self._turns.take(needs, "wake")
        return self._has_turn

    def _woke(self, failure: Failure | None) -> None:
        self._wake_failure = failure
        if failure is None:
            self._totals["wakes"] += 1
            self._idle_since = None
        else:
            self._has_turn = False
            self._next_attempt = time.monotonic() + _WAKE_RETRY_SECONDS

    @contextlib.contextmanager
    def _turn(self, needs: Mapping[str, Need]) -> Iterator[None]:
        try:
            if not self._wait_for_turn(needs, "wake", self._timeout):
                raise Failure("OutOfMemoryError", self._cause()).as_error()
            yield
        finally:
            self._end_change()

    def _wait_for_turn(self, needs: Mapping[str, Need], change: Change, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._turns.take(needs, change):
            if time.monotonic() >= deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True

    def _cause(self) -> str:
        if self._is_resident() and not self._asleep_by_request:
            askers = " and ".join(map(str, self._turns.askers))
            obstacle = f"it is finishing earlier requests, in order to give way to {askers}"
        else:
            obstacle = self._turns.obstacle
        return (
            f"The engine got no GPU memory within {format_seconds(self._timeout)} "
            f"({settings.RESUME_TIMEOUT.variable}): {obstacle}. Try again later."
        )

    def _state(self) -> str:
        if self._asleep_by_request:
            return "asleep by request"
        if self.depth > Depth.AWAKE:
            return "waiting for room" if self._held else _STATES[self.depth]
        return "giving way" if self._asked else "busy" if self._idle_since is None else "idle"

    def _end_change(self) -> None:
        self._publish_metrics()
        self._turns.finish(**self._fields(self._deepest(time.monotonic())))
        if not self._held:
            self._turns.leave_queue()

    def _publish(self, deepest: Depth) -> None:
        waits = len(self._held), self._held.wait_seconds
        summary = (self._state(), self.depth, self._idle_since, deepest, waits)
        if summary != self._published:
            self._published = summary
            self._publish_metrics()
            self._turns.describe(**self._fields(deepest))

    def _publish_metrics(self) -> None:
        """Call before the notice changes, so that the metrics never lag behind the neighbours."""
        if metrics.shared_between_processes():
            with contextlib.suppress(OSError):  # `EngineMemory` logs what is wrong.
                metrics.publish_idle(self.report())

    def _fields(self, deepest: Depth) -> dict[str, Any]:
        serves = self.depth == Depth.AWAKE and not self._asleep_by_request
        return {
            "state": self._state(),
            "gpus": sorted({rank.gpu for rank in self._ranks}),
            "ranks": [rank.notice_id for rank in self._ranks],
            "idle_since": self._idle_since,
            "gifts": footprint.gifts(self._ranks, depths_between(self.depth, deepest)),
            "headroom": footprint.headroom(self._ranks) if serves else {},
        }


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MemorySaverError(
            f"{settings.IDLE_SLEEP.variable} cannot work here: {error}. Correct that, or unset it"
        ) from None
