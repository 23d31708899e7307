"""One engine, and the rule that it serves only with all its memory and valid weights."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from tms_integrations._base.log import logger
from tms_integrations._engines.client.protocol import (
    TAGS,
    Adapter,
    Bucket,
    Client,
    EngineError,
    Entry,
    Group,
    NoAnswerError,
    NotAllowedError,
    Outcome,
    Status,
    Tag,
)
from tms_integrations.rlhf import _verdict
from tms_integrations.rlhf._options import Options
from tms_integrations.rlhf._state import ReplicaState
from tms_integrations.rlhf._threads import Jobs

LOOPBACK = "127.0.0.1"
_CANNOT_RELEASE = (
    "a release could not free them. Release only 'kv_cache' and 'cuda_graph', or free the "
    "trainer's model first"
)


class Location(NamedTuple):
    """Where an engine's front end runs. Some of its ranks may run elsewhere."""

    on_this_host: bool
    own_address: Callable[[], str] = lambda: LOOPBACK  # the trainer's, on the way to that engine
    in_process: bool = False


class Replica:
    """The engine's plugin knows the true state, and `refresh` reads it.

    Between two readings, and always where there is no plugin, this class keeps its own record. A
    call that fails may still have taken effect, so the worse state is recorded first.
    """

    def __init__(
        self, index: int, name: str, client: Client, options: Options, location: Location
    ) -> None:
        self.index = index
        self.name = name
        self.client = client
        self.location = location
        self.traits = client.describe()
        self.weights_version = 0
        self.size_bytes: int | None = None  # what a release frees, if the engine tells
        self.unused_names: frozenset[str] = frozenset()  # in the last push that succeeded
        self.answers = True  # False after a call that got no answer, or that was interrupted
        self.shared = False  # a trainer has mapped its weights
        self.base_id: str | None = None  # see `WeightsStatus`
        self._may_have_adapter = False
        self._adapter_is_new = False  # it is part of the push that is running
        self._options = options
        self._serving = self._weights_valid = True
        self._released: set[Tag] = set()  # what has to be resumed before the engine may serve
        self._drained = False
        self._updating = False
        self._update_left_open = False  # perhaps by a trainer that died
        self._unverified_names: set[str] = set()  # sent since the last push that succeeded
        self._adopt(client.status())
        if not self.traits.verifies:
            logger.warning(
                "%s shows no sign of the tms-integrations plugin, so pushes to it cannot be "
                "verified, and its weights will not be dropped. Start it with "
                "--enable-memory-saver, and run `tms-integrations doctor` in its environment",
                name,
            )

    @property
    def state(self) -> ReplicaState:
        released = frozenset(self._released)
        return ReplicaState(self.name, self._serving, released, self._weights_valid)

    def refresh(self) -> None:
        """Call while no push of ours is running."""
        self._updating = self._adapter_is_new = False
        if self.traits.verifies:
            if not self.traits.gpus:  # A pipeline tells them only while it is idle.
                self.traits = self.client.describe()
            self._adopt(self.client.status())

    def refresh_after_failure(self) -> None:
        if self.traits.verifies:
            status = self.client.status()
            self._released = set(status.released)
            self._adopt(status)

    def _adopt(self, status: Status) -> None:
        self.size_bytes = status.size_bytes
        if status.weights is None:
            # Whoever stopped this engine may have dropped its weights, or half updated them.
            self._weights_valid = status.admitting
            self._released = set(() if status.admitting else TAGS)
        else:
            self.weights_version = status.weights.version
            self.shared, self.base_id = status.weights.shared, status.weights.base_id
            self._may_have_adapter = status.weights.adapter is not None
            self._weights_valid = not (status.weights.undefined or status.weights.half_updated)
            self._update_left_open = status.weights.half_updated
            # An engine may release more tags than it was asked to, and resume some only with the
            # last. While we hold it, the caller's own list says when it may serve again.
            if status.admitting or not self._drained:
                self._released = set(status.released)
        self._drained &= not status.admitting
        self._serving = status.admitting and not self._released and self._weights_valid

    def check_can_release(self, tags: Collection[Tag], keep_weights: bool | None) -> None:
        if self.traits.release_obstacle:
            raise EngineError(self.traits.release_obstacle)
        if "weights" in tags:
            self.check_unshared(_CANNOT_RELEASE)
        if "weights" not in tags or not self.traits.keep_obstacle:
            return
        if keep_weights:
            raise EngineError(self.traits.keep_obstacle)
        if not self.traits.verifies:
            raise EngineError(
                "without the plugin, nothing could tell whether a push replaces all the weights "
                f"that this would drop. {self.traits.keep_obstacle}"
            )

    def check_unshared(self, consequence: str) -> None:
        if self.shared:
            self.refresh()  # The trainer may have freed its model since.
        if self.shared:
            raise EngineError(f"a trainer shares its weights, so {consequence}")

    @property
    def tags_of_step(self) -> Collection[Tag]:
        return [tag for tag in TAGS if not (self.shared and tag == "weights")]

    def release(self, tags: Collection[Tag], keep_weights: bool) -> None:
        if "weights" in tags:
            self.check_unshared(_CANNOT_RELEASE)
        keep_weights = keep_weights or not self.traits.verifies
        self._drain()
        self._close_stale_update()
        dropped = not keep_weights or self.traits.keep_obstacle
        if "weights" in tags and dropped:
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
            self._drain()
            self.client.resume(tags)
            self._released.difference_update(tags)

    def begin_update(self) -> None:
        if not self._updating:
            self._open_for_writing()
            self.client.begin_update()

    def load(self, bucket: Bucket) -> None:
        self.client.load(bucket)
        self._note_sent(entry.name for entry in bucket.entries)

    @contextlib.contextmanager
    def ready_to_join(self) -> Iterator[None]:
        """The stages of a pipeline can join an NCCL group together only while they are idle."""
        held = self._serving and self.traits.ranks > 1
        if held:
            self._drain()
        self._close_stale_update()
        try:
            yield
        except NoAnswerError:
            held = False
            raise
        finally:
            if held:
                self._serve()

    def receive(self, group: Group, entries: Sequence[Entry]) -> None:
        self.client.receive(group, entries)
        self._note_sent(entry.name for entry in entries)

    def end_update(self, names: Collection[str], version: int) -> None:
        self._accept(self.client.end_update(), names, version)

    def reload(self, folder: str, names: Collection[str], version: int) -> None:
        self._open_for_writing()
        self._note_sent(names)
        self._accept(self.client.reload(folder), names, version)

    def wake_weights(self) -> None:
        """Bring the weights back, if they are released, without serving."""
        if "weights" in self._released:
            self._hold_with_weights()

    def begin_adapter(self) -> None:
        self._hold_with_weights()
        self._close_stale_update()

    def set_adapter(self, adapter: Adapter) -> None:
        """The replica stays out of service until `commit`, or the end of a push of its base."""
        self._weights_valid, self.unused_names = False, frozenset()
        self._may_have_adapter = self._adapter_is_new = True
        self.client.set_adapter(adapter)

    def commit(self, version: int) -> None:
        self.client.commit(version)
        self._updating = self._update_left_open = self._adapter_is_new = False
        self._weights_valid, self.weights_version = True, version
        self._unverified_names.clear()
        if not self._released:
            self._serve()

    def cancel_update(self) -> None:
        if self._updating:
            self._updating = False
            self.client.cancel_update()

    def _close_stale_update(self) -> None:
        if self._update_left_open:
            self.client.cancel_update()

    def _note_sent(self, names: Iterable[str]) -> None:
        if not self.traits.verifies:
            self._unverified_names.update(names)

    def _hold_with_weights(self) -> None:
        self._drain()
        if not self.shared:
            self.client.resume(["weights"])
        self._released.discard("weights")

    def _open_for_writing(self) -> None:
        self._hold_with_weights()
        self._updating, self._weights_valid = True, False

    def _accept(self, outcome: Outcome | None, names: Collection[str], version: int) -> None:
        if outcome is None:
            missing = frozenset(self._unverified_names.difference(names))
            outcome = Outcome(True, frozenset(), missing, frozenset(), None)
        _verdict.require_valid(outcome, self._options.strict)
        if self._may_have_adapter and not self._adapter_is_new:
            self.client.set_adapter(None)  # It was made for the weights that are now gone.
            self._may_have_adapter = False
        self.commit(version)
        self.unused_names = outcome.unused

    def _drain(self) -> None:
        if self._drained:
            return
        was_serving, self._serving = self._serving, False
        try:
            self.client.drain(self._options.abort)
        except NotAllowedError:
            self._serving = was_serving
            raise
        self._drained = True

    def _serve(self) -> None:
        self._drained = False
        self.client.serve()
        self._released.clear()
        self._serving = True

    @contextlib.contextmanager
    def noting_silence(self) -> Iterator[None]:
        """Sets `answers` by how the block ends."""
        self.answers = False
        try:
            yield
        except NoAnswerError:
            raise
        except Exception:
            self.answers = True
            raise
        self.answers = True


class Recipients:
    """The replicas that one transport serves in one push. One that fails takes no further part."""

    def __init__(self, replicas: Sequence[Replica], failures: dict[int, Exception]) -> None:
        self._replicas = replicas
        self._failures = failures

    @property
    def live(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.index not in self._failures]

    def attempt(self, work: Callable[[Replica], object]) -> None:
        self.finish(start_on_each(self.live, work))

    def finish(self, jobs: Jobs) -> None:
        self._failures.update(jobs.finish())

    def disband(self) -> None:
        """Let go of the errors, whose tracebacks would keep the caller's model alive."""
        self._replicas, self._failures = (), {}


def on_each(replicas: Sequence[Replica], work: Callable[[Replica], object]) -> dict[int, Exception]:
    """Do `work` on all replicas at once, and return the errors by index once all have ended."""
    return start_on_each(replicas, work).finish()


def start_on_each(
    replicas: Sequence[Replica], work: Callable[[Replica], object], *, background: bool = False
) -> Jobs:
    """With `background`, the calling thread is free until it calls `finish` on the result.

    Engines in this process are not thread-safe, so they take turns on that thread, in `finish`.
    """

    def attempt(replica: Replica) -> None:
        with replica.noting_silence():
            work(replica)

    calls = {replica.index: functools.partial(attempt, replica) for replica in replicas}
    here = [replica.index for replica in replicas if replica.location.in_process]
    return Jobs(calls, here if background else here or list(calls)[:1])
