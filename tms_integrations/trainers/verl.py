"""The plugin through which verl's FSDP2 engine offloads with `offload()`. Run on verl 0.9.1.

verl imports this module by its entry point and calls nothing in it, so the import does the work. It
does nothing unless TMS_OFFLOAD is on.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Generator, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tms_integrations import settings
from tms_integrations._base.log import logger, warn_once
from tms_integrations.trainers._patching import after_import, wrap

if TYPE_CHECKING:
    from tms_integrations._offload import TrainerState

__all__: list[str] = []

_ENGINE_MODULE = "verl.workers.engine.fsdp.transformer_impl"
# The engine calls these from its checkpoints and exports, as well as from `to`.
_COPYING_FUNCTIONS = (
    "load_fsdp_model_to_gpu",
    "offload_fsdp_model_to_cpu",
    "offload_fsdp_optimizer",
)

_numbers = itertools.count()  # one process may hold an actor and a critic
_states: "weakref.WeakKeyDictionary[Any, TrainerState]" = weakref.WeakKeyDictionary()


def _state_of(engine: Any) -> "TrainerState | None":
    """Offloads the engine at the first call. None for an engine that is left to verl."""
    from tms_integrations._offload import offload, state_of  # imports torch

    config = engine.engine_config
    if engine not in _states and not config.forward_only:
        if config.strategy != "fsdp2" or config.offload_policy:
            warn_once("TMS_OFFLOAD has no effect: it needs strategy=fsdp2 without offload_policy")
            return None
        if not (config.param_offload or config.optimizer_offload):
            warn_once("TMS_OFFLOAD is on, but param_offload and optimizer_offload are both off")
        tag = f"verl {next(_numbers)}"
        _states[engine] = state_of(offload(engine.module, engine.optimizer, tag=tag))
        logger.warning("TMS_OFFLOAD: %s is offloaded under the tag %r", type(engine).__name__, tag)
    return _states.get(engine)


def _to(
    original: Callable[..., None],
    engine: Any,
    device: str,
    model: bool = True,
    optimizer: bool = True,
    grad: bool = True,
) -> None:
    state = _state_of(engine)
    if state is None:
        original(engine, device, model=model, optimizer=optimizer, grad=grad)
    elif device == "cpu":
        state.pause(model=model, optimizer=optimizer)
    else:
        state.resume(model=model, optimizer=optimizer)


def _unless_offloaded(original: Callable[..., None], thing: Any, *args: Any, **kwargs: Any) -> None:
    if not any(state.has(thing) for state in _states.values()):
        original(thing, *args, **kwargs)


@contextlib.contextmanager
def _resident(state: "TrainerState", *, optimizer: bool) -> Iterator[None]:
    """Resumes the model and perhaps the optimizer, and then pauses again what was paused."""
    state.wait()
    was_paused = {"model": state.model_paused, "optimizer": optimizer and state.optimizer_paused}
    state.resume(optimizer=optimizer)
    try:
        yield
    finally:
        state.pause(**was_paused)


def _checkpoint(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    state = _states.get(engine)
    with _resident(state, optimizer=True) if state else contextlib.nullcontext():
        return original(engine, *args, **kwargs)


def _export(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """verl returns a generator that reads the model later, so the model stays until that ends."""
    state = _states.get(engine)
    if state is None:
        return original(engine, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_resident(state, optimizer=False))
        items, peft_config = original(engine, *args, **kwargs)
        if not isinstance(items, Iterator):
            return [*map(_detached_from_trainer, items)], peft_config
        return _stream(items, state, stack.pop_all()), peft_config


def _stream(
    items: Iterator[tuple[Any, ...]], state: "TrainerState", cleanup: contextlib.ExitStack
) -> Iterator[tuple[Any, ...]]:
    def keep_resident() -> None:
        if state.model_paused:  # by `to`, or by another export that has ended
            cleanup.enter_context(_resident(state, optimizer=False))

    with cleanup:
        try:
            keep_resident()
            for item in items:
                yield _detached_from_trainer(item)
                keep_resident()
        finally:
            if isinstance(items, Generator):  # closing it may unmerge LoRA, which writes the model
                keep_resident()
                items.close()


def _detached_from_trainer(item: tuple[Any, ...]) -> tuple[Any, ...]:
    """The receiver may use a tensor after the next pause, so one in a tag is copied out of it."""
    from tms_integrations import _memory
    from tms_integrations._torch.tensors import storages_in

    name, tensor, *rest = item
    if any(_memory.segment_at(storage.data_ptr()) for storage in storages_in(tensor)):
        tensor = tensor.detach().clone()
    return (name, tensor, *rest)


def _patch(module: ModuleType) -> None:
    engine = module.FSDPEngine
    patches: list[tuple[Any, str, Callable[..., Any]]] = [
        (engine, "to", _to),
        (engine, "save_checkpoint", _checkpoint),
        (engine, "load_checkpoint", _checkpoint),
        (engine, "get_per_tensor_param", _export),
        (engine, "get_per_tensor_param_shard", _export),
        *((module, name, _unless_offloaded) for name in _COPYING_FUNCTIONS),
    ]
    if missing := [name for owner, name, _ in patches if not hasattr(owner, name)]:
        raise RuntimeError(
            f"TMS_OFFLOAD does not work with this verl, whose FSDP engine lacks "
            f"{', '.join(missing)}. Unset it, or use verl 0.9.1"
        )
    for patch in patches:
        wrap(*patch)


def _register() -> None:
    try:
        wanted = settings.OFFLOAD.get()
    except ValueError as error:
        logger.error("%s", str(error))  # verl would log it only at the debug level
        raise
    if wanted:
        # Not now: importing the engine can start CUDA before Ray has given the worker its GPU.
        after_import(_ENGINE_MODULE, _patch)


_register()
