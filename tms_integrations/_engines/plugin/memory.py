"""Pauses and resumes an engine's tags, and reports that in the log and the metrics."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tms_integrations import __version__, _memory, settings, torch_memory_saver
from tms_integrations._base.units import format_bytes
from tms_integrations._engines.plugin import metrics


class EngineMemory:
    """The managed memory of one worker process of an engine."""

    def __init__(self, engine: str, worker: str, logger: logging.Logger) -> None:
        # A mistyped variable should stop the launch, not the first release an hour later.
        for option in settings.OPTIONS:
            option.get()
        self._worker = worker
        self._logger = logger
        logger.info("tms-integrations %s manages the GPU memory of %s", __version__, engine)

    def ready(self, plan: Mapping[str, str | None], *, prepare_by_default: bool) -> None:
        """Call once the engine has loaded its weights and captured its graphs.

        `plan` holds the tags that a release will keep, as `release` takes them.
        """
        asked = settings.PREPARE.get()
        self.report()
        if plan and (prepare_by_default if asked is None else asked):
            _memory.prepare(plan)

    def release(
        self, plan: Mapping[str, str | None], discard: Sequence[tuple[int, int]] = ()
    ) -> list[str]:
        """Pause the active tags of `plan`, all or none. Returns them."""
        plan = {tag: backup for tag, backup in plan.items() if not _memory.is_paused(tag)}
        if plan:
            start = time.perf_counter()
            try:
                _memory.pause(plan, discard=discard)
            except Exception as error:
                self._failed("release", plan, error)
                raise
            self._succeeded("released", plan, time.perf_counter() - start)
        return list(plan)

    def resume(self, tags: Iterable[str], timeout: float | None = None) -> list[str]:
        """Resume the paused ones of `tags`, all or none. Returns them."""
        tags = [tag for tag in tags if _memory.is_paused(tag)]
        if tags:
            wait = settings.RESUME_TIMEOUT.get() if timeout is None else timeout
            start = time.perf_counter()
            try:
                _memory.resume(tags, timeout=wait)
            except Exception as error:
                self._failed("resume", tags, error)
                raise
            self._succeeded("resumed", tags, time.perf_counter() - start)
        return tags

    def report(self) -> dict[str, Any]:
        """`stats()` as plain data, with its table. Also refreshes the metrics."""
        stats = torch_memory_saver.stats()
        report = {"worker": self._worker, "table": str(stats), **stats.as_dict()}
        if metrics.shared_between_processes():
            try:
                metrics.publish(report)
            except OSError as error:  # Such as a cleaned /tmp, which must not fail a pause.
                self._logger.warning("tms-integrations could not publish its metrics: %s", error)
        return report

    def _succeeded(self, verb: str, tags: Iterable[str], seconds: float) -> None:
        report = self.report()
        sizes = (f"{tag} ({format_bytes(report['tags'][tag]['size_bytes'])})" for tag in tags)
        self._logger.info(
            "tms-integrations %s %s in %.3f s; torch holds %s outside any tag",
            verb,
            ", ".join(sizes),
            seconds,
            format_bytes(report["untagged_bytes"]),
        )

    def _failed(self, verb: str, tags: Iterable[str], error: Exception) -> None:
        self._logger.error("tms-integrations could not %s %s: %s", verb, ", ".join(tags), error)
        self.report()
