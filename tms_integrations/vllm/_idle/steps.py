"""Carries out an `Idler`'s steps on all the workers of an engine core, or on none."""

from collections.abc import Callable
from typing import Any

from tms_integrations._engines.plugin.failures import Failure, attempt
from tms_integrations._engines.plugin.idle import Footprint, Idler, Step
from tms_integrations.vllm import _executor


class Steps:
    def __init__(self, core: Any, idler: Idler[Any]) -> None:
        self._core = core
        self._executor = core.model_executor
        self._idler = idler
        self._wake_up = core.wake_up  # as it is before `Loop` makes it wait for a turn

    def ready(self) -> None:
        self._idler.ready(
            self._footprints(),
            keeps_context=self._why_context_stays(),
            shares_weights=lambda: any(self._ask("shares_weights")),
        )

    def take(self, step: Step) -> None:
        if step is Step.WAKE:
            failure = self._wake()
        elif step is Step.RELEASE_CACHE:
            failure = self._release(lambda: _executor.release_cache(self._executor))
        elif step is Step.RELEASE_WEIGHTS:
            failure = self._release(lambda: self._executor.sleep(1))
        else:
            failure = self._move_context(release=step is Step.RELEASE_CONTEXT)
        # Only now is it known how much stays with the context.
        self._idler.done(failure, self._footprints() if step is Step.RELEASE_WEIGHTS else ())

    def restore_context_for_sleep(self) -> None:
        with self._idler.room_for_restore():
            if failure := self._move_context(release=False):
                # vLLM would answer any Exception, and go on without a context.
                raise SystemExit(f"The CUDA context is lost, so the engine ends: {failure}")

    def workers_sleep_or_update(self) -> tuple[bool, bool]:
        sleeping, updating = zip(*self._ask("sleeps_or_updates"), strict=True)
        return any(sleeping), any(updating)

    def _footprints(self) -> list[Footprint]:
        return self._ask("idle.footprint")

    def _ask(self, method: str) -> list[Any]:
        replies = _executor.ask_hooks(self._executor, method)
        if None in replies:
            raise Failure("MemorySaverError", _NO_PLUGIN).as_error()
        _executor.raise_failures(replies, "The workers could not tell their state.")
        return replies

    def _why_context_stays(self) -> str | None:
        config = self._core.vllm_config
        if config.parallel_config.world_size > 1:
            return None  # The idler has its own reason.
        if config.parallel_config.distributed_executor_backend != "uni":
            return "its worker has a process of its own, as with data parallelism"
        if self._core.tensor_ipc_receiver is not None:
            return "with --mm-tensor-ipc torch_shm, reading a request may call CUDA"
        if config.weight_transfer_config and config.weight_transfer_config.backend != "ipc":
            return "it takes weights through NCCL, whose memory the driver cannot restore"
        if config.kv_transfer_config or config.ec_transfer_config:
            return "a cache connector may call CUDA at any time"
        return None

    def _release(self, release: Callable[[], object]) -> Failure | None:
        """A connector's copies of the cache stay valid, and so do the multimodal caches."""
        if not self._core.reset_prefix_cache():
            return Failure("MemorySaverError", "blocks of the KV cache are still in use")
        before = set(self._executor.sleeping_tags)
        outcome = attempt(release)
        if not isinstance(outcome, Failure):
            return None
        if half_released := sorted(self._executor.sleeping_tags - before):
            self._wake_up(half_released)
        return outcome

    def _wake(self) -> Failure | None:
        """A failure after every worker has its memory cannot be undone, and ends the engine."""
        if failure := _first_failure(_executor.try_to_take(self._executor.collective_rpc, None, 0)):
            return failure
        self._wake_up()
        return None

    def _move_context(self, *, release: bool) -> Failure | None:
        method = "idle.memory.release_context" if release else "idle.memory.restore_context"
        return _first_failure(_executor.ask_hooks(self._executor, method))


_NO_PLUGIN = (
    "the engine cannot sleep when idle, because a worker has kept vLLM's own allocator. The log "
    "above says why"
)


def _first_failure(replies: list[Any]) -> Failure | None:
    return next((reply for reply in replies if isinstance(reply, Failure)), None)
