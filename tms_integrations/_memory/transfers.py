"""Pause, resume and prepare. Each acts on all of its tags or on none."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future

import torch

from tms_integrations._base import arguments
from tms_integrations._base.log import logger
from tms_integrations._base.units import format_bytes
from tms_integrations._memory import checks, claims, interrupts, reclaim, routes, watch
from tms_integrations._memory.progress import Progress, run_with_progress
from tms_integrations._memory.publishing import publish
from tms_integrations._memory.sharing import holder, owner
from tms_integrations._memory.tags import declare, quoted, record_pause_site, size_bytes
from tms_integrations._native import preload
from tms_integrations._native import transfers as native
from tms_integrations._native.registry import paused_flag
from tms_integrations._native.transfers import Options, Plan, Ranges
from tms_integrations._torch import allocator
from tms_integrations._torch.compiler import never_compiled
from tms_integrations.errors import MemorySaverError, OutOfMemoryError

_RETRY_SECONDS = 0.02
_ATTEMPTS_PER_TRIM = 50  # in the background, where each trim slows the threads that are working


@dataclasses.dataclass
class History:
    last_move_seconds: float = 0.0
    pauses: int = 0
    resumes: int = 0
    failures: int = 0
    pause_seconds: float = 0.0
    resume_seconds: float = 0.0


history: defaultdict[str, History] = defaultdict(History)


@never_compiled
def pause(
    plan: Plan,
    *,
    discard: Ranges = (),
    progress: Progress | None = None,
    options: Options | None = None,
) -> None:
    """Pause the active tags of `plan`. Whole chunks inside `discard` are left out of the backup.

    Here and below, `options` default to the settings.
    """
    declare(*plan)
    checks.require_no_upstream_hook()

    def work(_: claims.Claim) -> None:
        if all(map(paused_flag, plan)):
            return
        with _pausing(plan) as wanted:
            checks.require_no_capture("pause")
            if "default" in wanted:
                checks.require_sound_whole_process_mode()
                watch_whole_process()
            reclaim.trim()
            record_pause_site(wanted)
            call = functools.partial(native.pause, wanted, discard, options)
            run_with_progress(f"pause {quoted(wanted)}", call, progress)

    claims.stop_waiting_for_room([tag for tag in plan if paused_flag(tag)])
    claims.run(plan, work)


def pause_async(plan: Plan, *, options: Options | None = None) -> "Future[None]":
    """`pause` in the background. Nothing may use the tags' memory until it has ended."""
    declare(*plan)
    checks.require_no_upstream_hook()
    checks.require_no_capture("pause")
    reclaim.trim()  # now, before the caller goes on to fill torch's cache again
    record_pause_site(plan)

    def work(_: claims.Claim) -> None:
        with _pausing(plan) as wanted:
            native.pause(wanted, (), options, None)

    return claims.run_in_background(plan, work)


@contextlib.contextmanager
def _pausing(plan: Plan) -> Iterator[Plan]:
    """Yields the part of `plan` that is still active, for the block to pause."""
    wanted = {tag: arguments.backup(plan[tag]) for tag in plan if not paused_flag(tag)}
    with _recorded("pause", wanted):
        claims.require_closed(wanted)
        holder.let_go_of_dead()  # this process may be a holder of its own memory
        owner.require_unheld(wanted)
        yield wanted
    for note in owner.kept_by_orphans(wanted):
        logger.warning("%s", note)


@never_compiled
def resume(
    tags: Sequence[str],
    *,
    timeout: float = 0.0,
    progress: Progress | None = None,
    options: Options | None = None,
) -> None:
    """Resume the paused ones of `tags`, waiting up to `timeout` seconds for room."""
    declare(*tags)
    checks.require_no_capture("resume")
    timeout = arguments.timeout(timeout)
    claims.run(tags, functools.partial(_resume, tags, timeout, progress, options))


def resume_async(
    tags: Sequence[str], *, timeout: float = 0.0, options: Options | None = None
) -> "Future[None]":
    """`resume` in the background."""
    declare(*tags)
    timeout = arguments.timeout(timeout)
    checks.require_no_capture("resume")
    if any(map(paused_flag, tags)):
        reclaim.trim()  # now, before the caller goes on to fill torch's cache again
    work = functools.partial(_resume, tags, timeout, None, options)
    return claims.run_in_background(tags, work, may_wait=True)


def _resume(
    tags: Sequence[str],
    timeout: float,
    progress: Progress | None,
    options: Options | None,
    claim: claims.Claim,
) -> None:
    paused = [tag for tag in dict.fromkeys(tags) if paused_flag(tag)]
    claim.tags.intersection_update(paused)  # the others are free while this waits for room
    claims.notify()
    if not paused:
        return
    deadline = time.monotonic() + timeout
    call = functools.partial(native.resume, paused, options)
    with _recorded("resume", paused):
        late_attempts = 0  # those after the deadline, each of which follows a full reclaim
        reclaim_outdated: Callable[[], bool] | None = None
        for attempt in itertools.count():
            try:
                if claim.background:  # no bar is shown there
                    return call(None)
                reclaim.trim()  # so that what was freed during the pause is not mapped again
                return run_with_progress(f"resume {quoted(paused)}", call, progress)
            except OutOfMemoryError as error:
                shortage = str(error)
            may_help = reclaim_outdated is None or reclaim_outdated()
            if late_attempts >= (reclaim.MOST_RETRIES if may_help else 1):
                remedy = "Free memory there and resume again, or give resume a timeout"
                sentences = filter(None, [shortage, reclaim.advice(), remedy])
                raise OutOfMemoryError(". ".join(sentences))
            if attempt and (claim.stop_waiting or interrupts.process_is_exiting()):
                raise OutOfMemoryError(f"{shortage}. A pause, a cancel or exit ended the wait")
            late_attempts += time.monotonic() >= deadline
            if late_attempts or not attempt:
                reclaim_outdated = reclaim.for_resume(paused)
            elif attempt % _ATTEMPTS_PER_TRIM == 0:
                reclaim.trim()
            else:
                time.sleep(_RETRY_SECONDS)


@never_compiled
def watch_whole_process() -> None:
    """In whole-process mode, start following torch. The sooner, the less of its state is tagged."""
    if preload.whole_process() and torch.version.cuda is not None:
        watch.install()


def _avoid_paused_cache() -> None:
    """In whole-process mode torch's own cache is in the tag "default", and is paused with it."""
    if preload.whole_process() and torch.cuda.is_initialized():
        devices = range(torch.cuda.device_count() if paused_flag("default") else 0)
        routes.bypass_cache([one for one in devices if allocator.counters(one).reserved_bytes])


def prepare(plan: Plan, *, discard: Ranges = (), options: Options | None = None) -> "Future[None]":
    """Take the memory for the tags' backups in the background."""
    declare(*plan)
    wanted = {tag: arguments.backup(backup) for tag, backup in plan.items()}

    def work(_: claims.Claim) -> None:
        try:
            with _explained("prepare", wanted):
                native.prepare(wanted, discard, options)
        except Exception as error:
            # Few callers look at the future, so log the error too. It is passed as text, because
            # a log record that is kept would keep the traceback's tensors alive.
            logger.warning("%s", str(error))
            raise

    checks.require_no_capture("prepare")
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()  # a backup's size depends on the contents
    return claims.run_in_background(wanted, work)


@contextlib.contextmanager
def _explained(verb: str, tags: Collection[str]) -> Iterator[None]:
    """Adds to an error what was being done."""
    try:
        yield
    except MemorySaverError as error:
        size = format_bytes(sum(map(size_bytes, tags)))
        message = f"cannot {verb} {quoted(tags)} ({size}): {error}. Nothing has changed"
        raise type(error)(message) from None


@contextlib.contextmanager
def _recorded(verb: str, tags: Collection[str]) -> Iterator[None]:
    """Counts a transfer. One that raised may have worked, as Ctrl-C can follow a success."""
    start, returned = time.perf_counter(), False
    try:
        with _explained(verb, tags):
            yield
        returned = True
    finally:
        if "default" in tags:
            _avoid_paused_cache()
        seconds = time.perf_counter() - start
        for tag in tags:
            totals = history[tag]
            if not returned and bool(paused_flag(tag)) != (verb == "pause"):
                totals.failures += 1
                continue
            totals.last_move_seconds = seconds
            if verb == "pause":
                totals.pauses += 1
                totals.pause_seconds += seconds
            else:
                totals.resumes += 1
                totals.resume_seconds += seconds
        publish()
