"""A callback that offloads TRL's trainer while its colocated vLLM generates. Run on TRL 1.20."""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import transformers
from trl.generation.vllm_generation import VLLMGeneration

from tms_integrations._base.log import logger
from tms_integrations._offload import TrainerState, offload
from tms_integrations.trainers._patching import wrap

__all__ = ["MemorySaverCallback"]

_numbers = itertools.count()  # two trainers in one process must not be paused together
_awaiting_vllm: "weakref.WeakSet[MemorySaverCallback]" = weakref.WeakSet()


class MemorySaverCallback(transformers.TrainerCallback):
    """Pauses the model, the optimizer and any reference or reward model while vLLM generates.

    vLLM can then have most of the GPU. The trainer is back as soon as vLLM sleeps, so checkpoints
    and evaluation need no change.

        config = GRPOConfig(use_vllm=True, vllm_mode="colocate", vllm_enable_sleep_mode=True,
                            vllm_gpu_memory_utilization=0.85)
        GRPOTrainer(model, reward, config, dataset, callbacks=[MemorySaverCallback()]).train()

    Raises:
        ValueError: From the trainer's constructor, if vLLM is not colocated with sleep mode, or if
            DeepSpeed manages the model.
    """

    def __init__(self) -> None:
        self._trainer: Callable[[], Any] = lambda: None
        self._tag = f"trl {next(_numbers)}"
        self._given: weakref.WeakSet[Any] = weakref.WeakSet()
        self._attached: weakref.WeakSet[Any] = weakref.WeakSet()

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Called by the trainer before it starts vLLM, which measures the free memory."""
        self._find_trainer(args)
        _watch_vllm_start()
        _awaiting_vllm.add(self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Called by the trainer. Adopts the optimizer. A callback added late starts here."""
        self._attach(self._find_trainer(args).vllm_generation)
        self._offloaded()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Called by the trainer. A `rollout_func` may have pushed weights and left vLLM awake."""
        self._resume()

    def _find_trainer(self, args: Any) -> Any:
        """Callbacks are not told their trainer, but it is among the callers."""
        _check(args)
        frame = inspect.currentframe()
        while frame is not None:
            trainer = frame.f_locals.get("self")
            if isinstance(trainer, transformers.Trainer) and trainer.args is args:
                self._trainer = weakref.ref(trainer)
                return trainer
            frame = frame.f_back
        raise ValueError("MemorySaverCallback has to be called by the trainer that it was given to")

    def _offloaded(self) -> TrainerState:
        """Takes in what the trainer has made or wrapped since the last call."""
        trainer, state = self._trainer(), TrainerState.of(self._tag)
        if not (state.model_paused or state.optimizer_paused):
            found = [trainer.model, trainer.model_wrapped, trainer.optimizer]
            found += [getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", [])]
            things = [
                one for one in found if isinstance(one, torch.nn.Module | torch.optim.Optimizer)
            ]
            if new := [thing for thing in things if thing not in self._given]:
                offload(*new, tag=self._tag)
                self._given.update(new)
        return state

    def _resume(self) -> None:
        TrainerState.of(self._tag).resume()

    def _start_vllm(self, start: Callable[[], None], generation: Any) -> None:
        if next(generation.model.parameters()).device.type != generation.accelerator.device.type:
            start()  # the model is sharded and put on the GPU later
        else:
            state = self._offloaded()
            state.pause()
            try:
                start()
            finally:
                state.resume()
        self._attach(generation)

    def _attach(self, generation: Any) -> None:
        if generation not in self._attached:
            self._attached.add(generation)
            wrap(generation, "sync_weights", self._sync_weights)
            wrap(generation, "generate", functools.partial(self._generate, generation))
            wrap(generation.llm, "wake_up", self._wake_up)
            wrap(generation.llm, "sleep", self._sleep)

    def _sync_weights(self, sync_weights: Callable[[], None]) -> None:
        state = self._offloaded()
        state.resume(optimizer=False)
        state.start_optimizer_pause()
        try:
            sync_weights()
        except BaseException:
            state.resume()
            raise

    def _wake_up(self, wake_up: Callable[..., Any], tags: list[str] | None = None) -> Any:
        if tags is None or "kv_cache" in tags:
            self._offloaded().pause()
        return wake_up(tags=tags)

    def _sleep(self, sleep: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = sleep(*args, **kwargs)
        self._resume()
        return result

    def _generate(
        self, generation: Any, generate: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        try:
            return generate(*args, **kwargs)
        except BaseException:
            try:  # bring the trainer back, so that whoever catches this can still save it
                generation._llm_weights_sleeping = True
                generation.llm.sleep(level=2)
            except Exception as error:
                logger.warning("the trainer is still paused, because %s", str(error))
            raise


def _check(args: Any) -> None:
    wanted = {"use_vllm": True, "vllm_mode": "colocate", "vllm_enable_sleep_mode": True}
    if wrong := [f"{k}={v!r}" for k, v in wanted.items() if getattr(args, k, None) != v]:
        raise ValueError(f"MemorySaverCallback needs {', '.join(wrong)} in the trainer's config")
    if args.deepspeed:
        raise ValueError("MemorySaverCallback cannot offload a model that DeepSpeed manages")


@functools.cache
def _watch_vllm_start() -> None:
    def init_vllm(original: Callable[[Any], None], generation: Any) -> None:
        for callback in list(_awaiting_vllm):
            if getattr(callback._trainer(), "model", None) is generation.model:
                _awaiting_vllm.discard(callback)
                return callback._start_vllm(functools.partial(original, generation), generation)
        return original(generation)

    wrap(VLLMGeneration, "_init_vllm", init_vllm)
