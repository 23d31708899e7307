"""What one worker knows of its weights: which are undefined, and which version it holds.

An update is any change of the weights through the engine. A push is an update by a `Rollout`. Only
in a push are the names watched, and it counts only once the `Rollout` has seen every rank's
outcome and has committed it.
"""

import contextlib
import logging
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch

from tms_integrations import _memory
from tms_integrations._engines.plugin import markers
from tms_integrations._engines.plugin.loading import LoadWatch
from tms_integrations._engines.wording import some_of
from tms_integrations.errors import MemorySaverError, PausedMemoryError

WEIGHTS = "weights"  # Both engines have this tag.
Parameters = Mapping[str, torch.Tensor]


class Models(Protocol):
    """An engine's models, as one worker has them."""

    def target(self) -> Any:
        """The model that a push updates, as opposed to a draft model."""

    def replaceable(self) -> Parameters:
        """See `parameters.replaceable`."""

    def allow_partial_update(self) -> None:
        """Keep the engine from refusing the open update only because it is partial."""

    def partly_loaded(self) -> Parameters | None:
        """The parameters that the open update has loaded in part, or None if markers show them."""


def named_parameters(target: Any, drafts: list[Any]) -> dict[str, torch.Tensor]:
    """Each parameter once. The names of those that only a draft model has start with "draft"."""
    found = dict(target.named_parameters())
    shared = set(map(id, found.values()))
    for index, draft in enumerate(drafts):
        pairs = draft.named_parameters(prefix=f"draft{index or ''}")
        found.update((name, tensor) for name, tensor in pairs if id(tensor) not in shared)
    return found


class WeightState:
    def __init__(self, models: Models, logger: logging.Logger) -> None:
        self.models = models
        self.version = 0
        self.adapter: str | None = None  # the name of the pushed adapter
        self._adapter_uncommitted = False
        self._base_id = uuid.uuid4().hex
        self._logger = logger
        self._undefined: dict[str, markers.Markable] = {}
        self._to_mark: list[str] = []  # those that were dropped, until their memory is back
        self.resident = True
        self._updating = False
        self._load_failed = False
        self._damaged = False  # an update failed, and nothing tells which parameters it wrote
        self._half_loaded: set[str] = set()  # the names that uncommitted pushes have loaded
        self._watch: LoadWatch | None = None
        self._finishes_after_load = False
        self._spoiled: dict[str, markers.Markable] = {}
        self._outcome: dict[str, Any] | None = None
        self._checked = True
        self._marker_seconds = 0.0

    @property
    def in_push(self) -> bool:
        return self._watch is not None

    @contextlib.contextmanager
    def pausing(self, dropped: Parameters) -> Iterator[None]:
        """Put this around the pause of the weights. If the pause raises, nothing changes."""
        with self._timed():
            markables = markers.markables(dropped)
        yield
        self.resident = False
        self._undefined.update(markables)
        self._to_mark = list(markables)
        if markables:
            self._base_id = uuid.uuid4().hex

    def resumed(self) -> None:
        with self._timed():
            for name in self._to_mark:
                self._undefined[name].mark()
        self.resident, self._to_mark, self._checked = True, [], False

    def is_shared(self) -> bool:
        return bool(_memory.holders([WEIGHTS]))

    def require_unshared(self, action: str) -> None:
        """Call before anything releases or writes the weights. `action` is a verb."""
        if self.is_shared():
            raise MemorySaverError(
                f"cannot {action} the weights, because a trainer shares them. That ends when the "
                "trainer frees its model, or exits"
                + "".join(f". Now {one}" for one in _memory.holders([WEIGHTS]))
            )

    @contextlib.contextmanager
    def replacing_adapter(self, name: str | None) -> Iterator[None]:
        """Put this around the engine's unloading of the old adapter and loading of the new one."""
        if not self.resident:
            raise PausedMemoryError("the weights are released, so they cannot take an adapter")
        self._adapter_uncommitted, self._checked = True, False
        self.adapter = name or self.adapter  # A failure may leave either of the two loaded.
        yield
        self.adapter = name

    def begin_push(self) -> None:
        """Call while no update is open."""
        self.require_unshared("update")
        if not self.resident:
            raise PausedMemoryError("the weights are released, so they cannot take a push")
        self._outcome = None
        if self._damaged:
            self._mark(markers.markables(self.models.replaceable()))
            self._damaged = False
        self._watch = LoadWatch(self.models.target(), self._after_load)

    def update_started(self, *, finishes_after_load: bool = False) -> None:
        """`finishes_after_load` is for an engine call that both loads and finishes the update."""
        self._updating, self._load_failed, self._checked = True, False, False
        self._finishes_after_load = finishes_after_load

    def load_failed(self) -> None:
        self._load_failed = True

    def before_finish(self) -> None:
        """Note what a push has left incomplete, before the engine's processing can hide it."""
        if not self.in_push:
            return
        self.models.allow_partial_update()
        partly_loaded = self.models.partly_loaded()
        if partly_loaded is None:
            self._look_for_markers()
            current = dict(self.models.target().named_parameters()) if self._undefined else {}
            # A parameter without a loader may be one that the processing is about to compute.
            names = [n for n in self._undefined if hasattr(current.get(n), "weight_loader")]
            self._spoiled = {name: self._undefined[name] for name in names}
        else:
            self._spoiled = markers.markables(partly_loaded)

    def update_finished(self, failure: str | None = None) -> None:
        self._updating = self._finishes_after_load = False
        self._base_id = uuid.uuid4().hex
        self._look_for_markers()
        if self._watch is not None:
            self._damaged = failure is not None
            self._end_push(self._watch, failure)
        elif failure is not None or self._load_failed:
            self._damaged = True
        else:
            self._damaged, self._half_loaded, self._outcome = False, set(), None
            self.version += 1

    def abandon_push(self) -> None:
        """Forget a push that will not be committed. Call once the engine's update is closed."""
        if self._watch is not None:
            self._end_push(self._watch, None)
        self._outcome = None

    def commit_push(self, version: int) -> None:
        self.version, self._half_loaded, self._outcome = version, set(), None
        self._adapter_uncommitted = False

    def check_once(self) -> bool:
        """Before the first forward pass after a change, warn of invalid weights and return True."""
        if self._checked:
            return False
        self._checked = True
        self.refresh()
        if problem := describe_problem(self.report()):
            self._logger.warning(
                "tms-integrations: the engine is serving wrong weights, because %s. "
                "Load all of its weights before you use its output.",
                problem,
            )
        return True

    def refresh(self, *, quick: bool = False) -> None:
        """Notice what code outside the engine's update calls has written.

        `quick` stops at the first marker, so it may leave defined parameters listed as undefined.
        """
        if not (self._undefined and self.resident) or self._updating or self.in_push:
            return
        if not (quick and markers.still_marked(dict([next(iter(self._undefined.items()))]))):
            self._look_for_markers()
            self.version += not self._undefined

    def report(self) -> dict[str, Any]:
        """Plain data. `push` is the outcome of a push that has finished and is not committed."""
        unfinished = self._updating or self._damaged or bool(self._half_loaded)
        return {
            "version": self.version,
            "undefined": list(self._undefined),
            "half_updated": unfinished or self._adapter_uncommitted,
            "adapter": self.adapter,
            "shared": self.is_shared(),
            "base_id": None if unfinished or self._undefined else self._base_id,
            "push": self._outcome,
            "marker_seconds": self._marker_seconds,
        }

    def _after_load(self) -> None:
        if self._finishes_after_load:
            self.before_finish()

    def _end_push(self, watch: LoadWatch, failure: str | None) -> None:
        self._watch = None
        watch.stop()
        model = self.models.target()
        replaced = [name for name, one in self._spoiled.items() if one.words() is None]
        current = dict(model.named_parameters()) if replaced else {}
        self._mark(self._spoiled | markers.markables({name: current[name] for name in replaced}))
        self._spoiled = {}

        used, unused = watch.names(used=True), watch.names(used=False)
        if getattr(getattr(model, "config", None), "tie_word_embeddings", False):
            # A state dict holds the tied matrix twice, and the engines load it once.
            unused = {name for name in unused if not name.endswith("lm_head.weight")}
        self._outcome = {
            "loaded": len(used),
            "unused": sorted(unused),
            "not_repeated": sorted(self._half_loaded - used),
            "failure": failure,
        }
        self._half_loaded |= used

    def _mark(self, markables: Mapping[str, markers.Markable]) -> None:
        for markable in markables.values():
            markable.mark()
        self._undefined.update(markables)

    def _look_for_markers(self) -> None:
        if self.resident and self._undefined:
            left = markers.still_marked(self._undefined)
            self._undefined = {name: self._undefined[name] for name in left}

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._to_mark and torch.cuda.is_initialized():
            torch.cuda.synchronize()  # New weights may arrive on another stream, or by RDMA.
        self._marker_seconds += time.perf_counter() - start


def describe_problem(report: Mapping[str, Any]) -> str | None:
    """Why the weights of a `WeightState.report` are not valid, or None if they are."""
    if names := report["undefined"]:
        return f"{len(names)} parameters are undefined, wholly or in part: {some_of(names)}"
    return "an update has failed, or has not finished" if report["half_updated"] else None
