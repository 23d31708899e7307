"""The process's one saver state, and the moves over several tags that the plugins need too."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future

import torch

from tms_integrations import _checks, _moves, _native, _pools, _sites, settings
from tms_integrations._ledger import Ledger
from tms_integrations._moves import Progress
from tms_integrations._native import Meter, Segment, logger
from tms_integrations._units import format_bytes
from tms_integrations.errors import MemorySaverError, OutOfMemoryError

__all__ = ["Segment", "runtime"]

_RETRY_SECONDS = 0.02


def _names(tags: Sequence[str]) -> str:
    return ", ".join(map(repr, tags))


class Runtime:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self.paused = self.ledger.paused
        self.hook_mode: str | None = None
        self.margin_bytes = 0
        self._warned: set[str] = set()

    segments = staticmethod(_native.segments)
    segment_at = staticmethod(_native.segment_at)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", message)

    def declare(self, *tags: str) -> None:
        for tag in tags:
            _native.tag_id(_checks.tag(tag))

    def tags(self) -> list[str]:
        if settings.INIT_ENABLE.get():
            self.declare("default")
        return _native.tag_names()

    def select(self, tag: str | None) -> list[str]:
        """The tags that a caller's argument stands for."""
        _native.require_owner()
        known = self.tags()
        if tag is None:
            return known
        tag = _checks.tag(tag)
        if tag in known:
            return [tag]
        self.warn_once(
            f"tag {tag}",
            f"nothing was done, because no region has the tag {tag!r}. "
            f"Known tags: {_names(known) or 'none'}",
        )
        return []

    def trim(self, *tags: str) -> None:
        for tag in tags:
            _pools.region_pools.retire(tag)
        _pools.graph_pools.retire_unused()
        _pools.empty_cache()

    def pause(
        self,
        plan: Mapping[str, str | None],
        *,
        discard: Sequence[tuple[int, int]] = (),
        progress: Progress | None = None,
    ) -> None:
        self.declare(*plan)
        _checks.hooks()
        self.ledger.run_claimed(set(plan), lambda: self._pause(plan, discard, progress))

    def _pause(
        self,
        plan: Mapping[str, str | None],
        discard: Sequence[tuple[int, int]],
        progress: Progress | None,
    ) -> None:
        for tag in plan:
            if tag in self.paused and not _native.tag_bytes(tag).paused:
                del self.paused[tag]  # Ctrl-C cut the last move's booking short
        wanted = {t: _checks.backup(keep) for t, keep in plan.items() if t not in self.paused}
        if not wanted:
            return
        with self._moving("pause", list(wanted)):
            self.ledger.refuse_open(wanted)
            _checks.not_capturing("pause")
            if "default" in wanted:
                _checks.whole_process()
            self.trim(*wanted)
            self.paused.update(dict.fromkeys(wanted, _sites.caller()))
            _moves.run(
                f"pause {_names(list(wanted))}",
                lambda meter: _native.pause(wanted, discard, meter),
                progress,
            )

    def resume(
        self, tags: Sequence[str], *, timeout: float = 0.0, progress: Progress | None = None
    ) -> None:
        self.declare(*tags)
        _checks.not_capturing("resume")
        timeout = _checks.timeout(timeout)
        self.ledger.run_claimed(set(tags), lambda: self._resume(tags, timeout, progress))

    def resume_async(self, tags: Sequence[str], *, timeout: float = 0.0) -> "Future[None]":
        timeout = _checks.timeout(timeout)
        _checks.not_capturing("resume")
        if any(tag in self.paused for tag in tags):
            # Here, because in the background it could break another thread's capture.
            _pools.empty_cache()
        return self._in_background(
            "resume", tags, lambda: self._resume(tags, timeout, None, in_foreground=False)
        )

    def prepare(self, plan: Mapping[str, str | None]) -> "Future[None]":
        wanted = {tag: _checks.backup(keep) for tag, keep in plan.items()}

        def work() -> None:
            try:
                with self._explained("prepare", list(wanted)):
                    _native.prepare(wanted)
            except Exception as error:
                # Few callers will look at the future. Text, since a log record may be kept.
                logger.warning("%s", str(error))
                raise

        _checks.not_capturing("prepare")
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()  # sizes depend on the contents
        return self._in_background("prepare", list(wanted), work)

    def _in_background(
        self, name: str, tags: Sequence[str], work: Callable[[], None]
    ) -> "Future[None]":
        """The tags are claimed before this returns, so later calls on them keep their order."""
        self.declare(*tags)
        claim = set(tags)
        owner = threading.Lock()  # whoever gets it first has to end the claim

        def claimed_work() -> None:
            if owner.acquire(blocking=False):
                self.ledger.run_claimed(claim, work, held=True)

        try:
            self.ledger.claim(claim)
            return _moves.in_background(claimed_work, name)
        except BaseException:  # Ctrl-C, or no thread could be started
            if owner.acquire(blocking=False):
                claim.clear()
            raise

    def _resume(
        self,
        tags: Sequence[str],
        timeout: float,
        progress: Progress | None,
        *,
        in_foreground: bool = True,
    ) -> None:
        tags = [tag for tag in dict.fromkeys(tags) if tag in self.paused]
        if not tags:
            return

        def attempt(meter: Meter | None) -> None:
            _native.resume(tags, meter)

        deadline = time.monotonic() + timeout
        with self._moving("resume", tags):
            while True:
                try:
                    if not in_foreground:
                        return attempt(None)
                    _pools.empty_cache()  # what was freed during the pause is not mapped again
                    return _moves.run(f"resume {_names(tags)}", attempt, progress)
                except OutOfMemoryError as error:
                    if time.monotonic() >= deadline:
                        raise OutOfMemoryError(
                            f"{error}. Free memory there and resume again, or give resume a timeout"
                        ) from None
                time.sleep(_RETRY_SECONDS)

    @contextlib.contextmanager
    def _explained(self, verb: str, tags: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except MemorySaverError as error:
            size = format_bytes(sum(_native.tag_bytes(tag).size_bytes for tag in tags))
            message = f"cannot {verb} {_names(tags)} ({size}): {error}. Nothing has changed"
            raise type(error)(message) from None

    @contextlib.contextmanager
    def _moving(self, verb: str, tags: Sequence[str]) -> Iterator[None]:
        """Books a move by what the core says of it, since Ctrl-C can come after a success."""
        start = time.perf_counter()
        try:
            with self._explained(verb, tags):
                yield
        finally:
            seconds = time.perf_counter() - start
            for tag in tags:
                is_paused = bool(_native.tag_bytes(tag).paused)
                if not is_paused:
                    self.paused.pop(tag, None)
                history = self.ledger.history[tag]
                if is_paused != (verb == "pause"):
                    history.failures += 1
                    continue
                history.last_move_seconds = seconds
                if is_paused:
                    history.pauses += 1
                    history.pause_seconds += seconds
                else:
                    history.resumes += 1
                    history.resume_seconds += seconds


runtime = Runtime()
