"""Pauses and resumes an engine's tags, and reports that in the log and the metrics."""

import contextlib
import gc
import logging
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from tms_integrations import __version__, _memory, settings
from tms_integrations._base.units import format_bytes
from tms_integrations._engines.plugin import metrics
from tms_integrations._engines.plugin.idle import Footprint
from tms_integrations._engines.plugin.parameters import address_of, in_tag
from tms_integrations._engines.plugin.weights import WEIGHTS as WEIGHTS
from tms_integrations._engines.plugin.weights import Parameters, WeightState, describe_problem
from tms_integrations._native import checkpoint
from tms_integrations._neighbours import this_process
from tms_integrations._torch.gpus import gpu_uuid
from tms_integrations.errors import MemorySaverError

KV_CACHE = "kv_cache"  # Both engines have this tag too.
_CONTEXT_BYTES = 1 << 30  # a generous guess, for where NVML does not know this process


@dataclass(frozen=True)
class Release:
    """What to pause, and what to keep of it."""

    backups: Mapping[str, str | None]  # for each tag: "host", "disk", "none", or None as allocated
    dropped: Parameters = field(default_factory=dict)  # the parameters that get no backup
    other_storages: Collection[int] = ()  # the addresses of further storages that get none

    def of_active_tags(self) -> dict[str, str | None]:
        return {tag: backup for tag, backup in self.backups.items() if not _memory.is_paused(tag)}

    def discarded_ranges(self) -> list[tuple[int, int]]:
        return _memory.discardable_ranges(
            WEIGHTS, {*map(address_of, self.dropped.values()), *self.other_storages}
        )


def own_gpu() -> str:
    """The UUID of the GPU that this worker computes on."""
    return gpu_uuid(torch.cuda.current_device())


class EngineMemory:
    """The managed memory of one worker process of an engine."""

    def __init__(self, engine: str, worker: str, logger: logging.Logger) -> None:
        # A mistyped variable should stop the launch, not the first release an hour later.
        for option in settings.OPTIONS:
            option.get()
        self.weights: WeightState | None = None  # set once the engine has its models
        self._worker = worker
        self._logger = logger
        self._last_backups: dict[str, str | None] = {}
        self._last_dropped: Parameters = {}
        self._last_report: dict[str, Any] = {}
        self._last_footprint: Footprint | None = None
        this_process().serves_engine(f"{engine} {worker}")
        logger.info("tms-integrations %s manages the GPU memory of %s", __version__, engine)

    def require_weights(self) -> WeightState:
        if self.weights is None:
            raise RuntimeError("the engine has not loaded its models yet")
        return self.weights

    def ready(self, kept: Mapping[str, str | None], *, prepare_by_default: bool) -> None:
        """Call once the engine has loaded its weights and captured its graphs.

        `kept` holds the tags that a release will keep, each with its backup.
        """
        asked = settings.PREPARE.get()
        # A neighbour's request may be waiting for the first release of an engine that idles.
        by_default = prepare_by_default or settings.IDLE_SLEEP.get() is not None
        self.publish()
        if kept and (by_default if asked is None else asked):
            _memory.prepare(kept)

    def reserve(self, release: Release) -> None:
        """Take the host memory and disk space for `release`, without unmapping anything."""
        if plan := release.of_active_tags():
            _memory.prepare(plan, discard=release.discarded_ranges()).result()

    def release(self, release: Release) -> None:
        """Pause the active tags of `release`, all or none."""
        plan = release.of_active_tags()
        if not plan:
            return
        with self._reported("release", plan), contextlib.ExitStack() as stack:
            if WEIGHTS in plan and self.weights:
                stack.enter_context(self.weights.pausing(in_tag(WEIGHTS, release.dropped)))
            _memory.pause(plan, discard=release.discarded_ranges() if WEIGHTS in plan else ())
        self._last_backups.update(plan)
        if WEIGHTS in plan:
            self._last_dropped = weakref.WeakValueDictionary(release.dropped)

    def resume(self, tags: Iterable[str], timeout: float | None = None) -> list[str]:
        """Resume the paused ones of `tags`, all or none. Returns them."""
        tags = [tag for tag in tags if _memory.is_paused(tag)]
        if tags:
            wait = settings.RESUME_TIMEOUT.get() if timeout is None else timeout
            with self._reported("resume", tags):
                _memory.resume(tags, timeout=wait)
                if WEIGHTS in tags and self.weights:
                    self.weights.resumed()
        return tags

    def undo_resume(self, tags: Iterable[str]) -> None:
        """Pause tags that `resume` has just returned, in the way that they were paused before."""
        backups = {tag: self._last_backups.get(tag) for tag in tags}
        self.release(Release(backups, self._last_dropped))

    def count_outside_cache(self, figures: Callable[[], tuple[int, int]]) -> None:
        """For a KV cache that is in no tag. `figures` gives its held and its released bytes."""
        this_process().outside_tags = figures

    def footprint(self, headroom_bytes: int = 0) -> Footprint:
        """This rank's memory, for `Idler`. `headroom_bytes` is what its requests may allocate."""
        if checkpoint.is_released() and self._last_footprint:
            return self._last_footprint
        stats = _memory.stats()
        sizes = {tag: figures.size_bytes for tag, figures in stats.items()}
        outside_held, outside_released = this_process().outside_tags()
        other = _CONTEXT_BYTES if stats.other_bytes is None else stats.other_bytes - outside_held
        self._last_footprint = Footprint(
            gpu=own_gpu(),
            notice_id=this_process().notice.id,
            cache_bytes=sizes.pop(KV_CACHE, 0) + outside_held + outside_released,
            weights_bytes=sum(sizes.values()),
            context_bytes=stats.untagged_bytes + max(0, other),
            headroom_bytes=headroom_bytes,
        )
        return self._last_footprint

    def release_context(self) -> None:
        """Give up the CUDA context. Until `restore_context`, any CUDA call waits for ever.

        Meanwhile `report`, `publish` and `footprint` repeat their last figures.
        """
        self.report(quick=True)
        gc.collect()  # A later collection could free a graph or an event, which is a CUDA call.
        if _memory.shares_anything():
            raise MemorySaverError("it is needed while memory is shared with another process")
        checkpoint.release()
        self._logger.info("tms-integrations released the CUDA context")

    def restore_context(self) -> None:
        """Call only once its room is secured: if this fails, the context is lost for good."""
        checkpoint.restore()
        self._logger.info("tms-integrations restored the CUDA context")

    def before_forward(self) -> None:
        if self.weights and self.weights.check_once():
            self.publish()

    def report(self, *, quick: bool = False) -> dict[str, Any]:
        """`stats()` and the state of the weights as plain data, with a table for people."""
        if self.weights and not checkpoint.is_released():
            self.weights.refresh(quick=quick)
        return self._report()

    def publish(self) -> None:
        """Bring this process's notice up to date, and the metrics if it publishes its own."""
        _memory.publish()
        if metrics.shared_between_processes():
            self._report()

    def _report(self) -> dict[str, Any]:
        if checkpoint.is_released():
            return dict(self._last_report)
        stats = _memory.stats()
        report = {"worker": self._worker, "gpu": own_gpu(), "table": str(stats), **stats.as_dict()}
        if self.weights:
            weights = report["weights"] = self.weights.report()
            verdict = describe_problem(weights) or "valid"
            report["table"] = f"{stats}\nWeights, version {weights['version']}: {verdict}"
        if metrics.shared_between_processes():
            try:
                metrics.publish(report)
            except OSError as error:  # Such as a cleaned /tmp, which must not fail a pause.
                self._logger.warning("tms-integrations could not publish its metrics: %s", error)
        self._last_report = dict(report)
        return report

    @contextlib.contextmanager
    def _reported(self, verb: str, tags: Collection[str]) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except Exception as error:
            names = ", ".join(tags)
            self._logger.error("tms-integrations could not %s %s: %s", verb, names, str(error))
            self.publish()
            raise
        seconds = time.perf_counter() - start
        report = self._report()
        sizes = (f"{tag} ({format_bytes(report['tags'][tag]['size_bytes'])})" for tag in tags)
        self._logger.info(
            "tms-integrations %sd %s in %.3f s; torch holds %s outside any tag",
            verb,
            ", ".join(sizes),
            seconds,
            format_bytes(report["untagged_bytes"]),
        )
