"""Follows a worker's weight updates, and runs what `Rollout` says about its push."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from tms_integrations._engines.plugin.memory import EngineMemory
from tms_integrations._engines.plugin.weights import WeightState
from tms_integrations.vllm import _transfers

_Method = Callable[..., Any]


class UpdateHooks:
    def __init__(self, worker: Any, memory: EngineMemory, state: WeightState) -> None:
        self._worker = worker
        self._memory = memory
        self._state = state
        self._unfinished = False  # vLLM has begun to reload the model, and has not finished
        self._abandoning = False

    def begin_push(self) -> None:
        self.abandon_push()
        self._state.begin_push()

    def abandon_push(self) -> None:
        """Only a finished reload puts the model back together, and drops its views of a bucket."""
        if self._unfinished and self._state.resident:
            with suppress(Exception):  # The hooks below record a failure.
                self._finish_abandoned_update()
        self._state.abandon_push()
        self._memory.publish()

    def _finish_abandoned_update(self) -> None:
        worker, self._abandoning = self._worker, True
        try:
            if worker.weight_transfer_engine is None:
                worker.reload_weights(weights_iterator=[])
            else:
                if not worker._weight_update_active:  # A failed load has closed the session.
                    worker.start_weight_update()
                worker.finish_weight_update()
        finally:
            self._abandoning = False

    def join(self, original: _Method, *args: Any, **kwargs: Any) -> None:
        info = dict(kwargs.get("init_info", {}))
        if info.pop("memory_saver_group", None) is None:
            original(*args, **kwargs)
            return
        engine = self._worker.weight_transfer_engine
        _transfers.leave_group(engine)  # Most releases would keep its GPU memory for ever.
        _transfers.check_reachable(info["master_address"], info["master_port"])
        original(init_info=info)
        # vLLM also takes the offset for the number of senders, which holds only in replica 0.
        engine.rank_offset = 1

    def start(self, original: _Method, *args: Any, **kwargs: Any) -> None:
        self._state.require_unshared("update")
        original(*args, **kwargs)
        self._unfinished = True
        self._state.update_started()

    def load(self, original: _Method, *args: Any, **kwargs: Any) -> None:
        was_open = self._worker._weight_update_active
        receiving: AbstractContextManager[None] = nullcontext()
        if self._state.in_push and "update_info" in kwargs:
            info = kwargs["update_info"] = _transfers.own_part(self._worker, kwargs["update_info"])
            engine = self._worker.weight_transfer_engine
            if getattr(engine, "model_update_group", None) is not None:
                receiving = _transfers.receiving(
                    engine, self._worker.get_model(), len(info["names"])
                )
        try:
            with receiving:
                original(*args, **kwargs)
        except Exception:
            if was_open:
                self._state.load_failed()
            raise

    def finish(self, original: _Method, *args: Any, **kwargs: Any) -> None:
        if not self._worker._weight_update_active:
            original(*args, **kwargs)  # It refuses.
            return
        self._state.before_finish()
        self._finish(lambda: original(*args, **kwargs))

    def reload(self, original: _Method, *args: Any, **kwargs: Any) -> None:
        self._state.require_unshared("update")
        self._unfinished = True
        self._state.update_started(finishes_after_load=True)
        self._finish(lambda: original(*args, **kwargs))

    def _finish(self, finish: Callable[[], None]) -> None:
        in_push = self._state.in_push
        try:
            finish()
        except Exception as error:
            self._state.update_finished(f"{type(error).__name__}: {error}")
            if not in_push:  # A push reads the failure with the rest of its outcome.
                raise
        else:
            self._unfinished = False
            if self._abandoning:
                self._state.load_failed()
            self._state.update_finished()
        finally:
            if not in_push:
                self._memory.publish()
