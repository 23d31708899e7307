"""The public call, and the object that it returns."""

import torch
from torch.optim import Optimizer

from tms_integrations._base import arguments
from tms_integrations._offload.inventory import Thing
from tms_integrations._offload.state import TrainerState


class Offloaded:
    """Pauses and resumes what was given to `offload()`."""

    def __init__(self, state: TrainerState, things: list[Thing]) -> None:
        self._state = state
        self._things = things  # the state refers to them only weakly

    def pause(self) -> None:
        """Back everything up, and free its GPU memory and torch's cache. Repeats do nothing.

        Tensors that have appeared since the last pause are adopted first. Gradients are kept,
        unless `optimizer.step()` has used them and the loop is known to clear them anyway.

        Raises:
            BackupError: There is no room for the backup. Everything is still active.
            PausedMemoryError: A tensor lies in another tag, which is paused.
        """
        self._state.pause()

    def resume(self, *, timeout: float = 0) -> None:
        """Bring everything back. Repeats do nothing.

        It returns once the model is there. The optimizer's state may still be arriving, and its
        first use waits for it.

        Args:
            timeout: How many seconds to wait for GPU memory to come free.

        Raises:
            OutOfMemoryError: The GPU has no room. Everything is still paused.
        """
        self._state.resume(timeout=timeout)

    def __repr__(self) -> str:
        state = "paused" if self._state.model_paused else "active"
        return f"<offloaded {self._state.tags[0]!r}: {state}>"


def offload(*things: Thing, tag: str = "trainer") -> Offloaded:
    """Make a trainer pausable, wherever and whenever its tensors were allocated.

    Each tensor's memory is adopted into `tag`, or into `tag + ".optimizer"` for an optimizer's
    state. That changes its address once, so call this before capturing CUDA graphs. Tensor objects,
    ties and views stay as they are. A warning names any tensor that cannot be adopted.

        trainer = offload(model, optimizer)
        trainer.pause()   # the GPU is free for the engine
        trainer.resume()  # train as usual

    Args:
        things: Modules, optimizers and tensors. Give DDP's wrapper, not the module inside it.
        tag: Calls with the same tag are paused and resumed together.

    Returns:
        An object with `pause()` and `resume()`.

    Raises:
        TypeError: A thing is none of those kinds, or is a TorchScript module.
        ValueError: There is no thing, or one is offloaded under another tag already.
        PausedMemoryError: The tag is paused, or a tensor lies in another tag that is.
    """
    if not things:
        raise ValueError("offload() needs at least one module, optimizer or tensor")
    checked = [_checked(thing) for thing in things]
    state = TrainerState.of(arguments.tag(tag))
    state.add(checked)
    return Offloaded(state, checked)


def state_of(trainer: object) -> TrainerState:
    """The internal side of what `offload()` returned. Raises TypeError for anything else."""
    if not isinstance(trainer, Offloaded):
        raise TypeError(
            f"a trainer is what offload(model, optimizer) returns, not {type(trainer).__name__}"
        )
    return trainer._state


def _checked(thing: object) -> Thing:
    # Wrappers such as accelerate's call the real optimizer, and only that one runs hooks.
    while isinstance(thing, Optimizer) and isinstance(
        inner := vars(thing).get("optimizer"), Optimizer
    ):
        thing = inner
    if not isinstance(thing, torch.nn.Module | Optimizer | torch.Tensor):
        raise TypeError(
            f"offload() takes modules, optimizers and tensors, not {type(thing).__name__}. "
            "Unpack a collection of them with *"
        )
    if isinstance(thing, torch.jit.ScriptModule):
        raise TypeError(
            "offload() cannot stop a TorchScript module from running while it is paused"
        )
    return thing
