"""One engine's state, and the rule that it serves only with all its memory and whole weights."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from tms_integrations._engines.client.protocol import TAGS, Bucket, Client, EngineError, Tag
from tms_integrations.rlhf._state import ReplicaState


class Replica:
    """A call that fails may still have taken effect, so the worse state is recorded first."""

    def __init__(
        self, index: int, name: str, client: Client, transport: str, in_process: bool, abort: bool
    ) -> None:
        self.index = index
        self.name = name
        self.client = client
        self.transport = transport
        self.in_process = in_process
        self.traits = client.describe()
        self._abort = abort
        # An engine that someone else put to sleep may have dropped its weights.
        asleep = self.traits.found_asleep
        self._serving = self._weights_valid = not asleep
        self._released: set[Tag] = set(TAGS if asleep else ())
        self._drained = False
        self._updating = False
        self._must_be_whole = False  # whether the update found no valid weights to build on
        self._names: set[str] = set()  # of every tensor that a finished push has held
        self._names_in_flight: set[str] = set()  # of those taken since

    @property
    def state(self) -> ReplicaState:
        released = frozenset(self._released)
        return ReplicaState(self.name, self._serving, released, self._weights_valid)

    def check_can_release(self, tags: Collection[Tag], keep_weights: bool | None) -> None:
        if self.traits.release_obstacle:
            raise EngineError(self.traits.release_obstacle)
        if keep_weights and "weights" in tags and self.traits.keep_obstacle:
            raise EngineError(self.traits.keep_obstacle)

    def release(self, tags: Collection[Tag], keep_weights: bool) -> None:
        self._drain()
        kept = not self.traits.keep_obstacle and (keep_weights or self.traits.always_keeps)
        if "weights" in tags and not kept:
            self._weights_valid = False
        self.client.release(tags, keep_weights)
        self._released.update(tags)

    def resume(self, tags: Collection[Tag]) -> None:
        if self._serving:
            return
        if "kv_cache" in tags and not self._weights_valid:
            raise EngineError("it cannot serve before new weights are pushed")
        if self._weights_valid and self._released.issubset(tags):
            self._serve()
        else:
            self.client.resume(tags)
            self._released.difference_update(tags)

    def begin_update(self) -> None:
        if not self._updating:
            self._open_for_writing()
            self._updating = True
            self._must_be_whole = not self._weights_valid
            self._weights_valid = False
            self.client.begin_update()

    def load(self, bucket: Bucket) -> None:
        self.client.load(bucket)
        self._names_in_flight.update(entry.name for entry in bucket.entries)

    def end_update(self, names: Collection[str]) -> None:
        if self._must_be_whole:
            self._check_whole(names)
        self.client.end_update()
        self._updating = False
        self._updated(names)

    def cancel_update(self) -> None:
        if self._updating:
            self._updating = False
            self.client.cancel_update()

    def reload(self, folder: str, names: Collection[str]) -> None:
        if not self._weights_valid:
            self._check_whole(names)
        self._open_for_writing()
        self._weights_valid = False
        self.client.reload(folder)
        self._updated(names)

    def _check_whole(self, names: Collection[str]) -> None:
        """Engines pass over missing tensors, so compare with what they were sent before."""
        missing = sorted((self._names | self._names_in_flight).difference(names))
        if missing:
            raise EngineError(
                f"the old weights are gone, and this push lacks {len(missing)} tensors that an "
                f"earlier one had: {', '.join(missing[:5])}{', ...' if missing[5:] else ''}. "
                "If the names have changed on purpose, make a new Rollout"
            )

    def _open_for_writing(self) -> None:
        self._drain()
        self.client.resume(["weights"])
        self._released.discard("weights")

    def _updated(self, names: Collection[str]) -> None:
        self._names.update(names)
        self._names_in_flight.clear()
        self._weights_valid = True
        if not self._released:
            self._serve()

    def _drain(self) -> None:
        self._serving = False
        if not self._drained:
            self.client.drain(self._abort)
            self._drained = True

    def _serve(self) -> None:
        self._drained = False
        self.client.serve()
        self._released.clear()
        self._serving = True


class Recipients:
    """The replicas that one transport serves in one push. One that fails takes no further part."""

    def __init__(self, replicas: Sequence[Replica], failures: dict[int, Exception]) -> None:
        self._replicas = replicas
        self._failures = failures

    @property
    def live(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.index not in self._failures]

    def attempt(self, work: Callable[[Replica], object]) -> None:
        self._failures.update(on_each(self.live, work))


def on_each(replicas: Sequence[Replica], work: Callable[[Replica], object]) -> dict[int, Exception]:
    """Do `work` on all replicas at once, and return the errors by index once all have ended.

    Engines in this process are not thread-safe, so they take turns on the calling thread.
    """
    failures: dict[int, Exception] = {}

    def attempt(replica: Replica) -> None:
        try:
            work(replica)
        except Exception as error:
            failures[replica.index] = error

    with ThreadPoolExecutor(max(len(replicas), 1), "tms-rlhf") as threads:
        here = [replica for replica in replicas if replica.in_process] or replicas[:1]
        for replica in replicas:
            if replica not in here:
                threads.submit(attempt, replica)
        for replica in here:
            attempt(replica)
    return failures
