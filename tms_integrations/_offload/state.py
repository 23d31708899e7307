"""Pauses and resumes everything that is offloaded under one tag."""

import contextlib
import functools
import gc
import time
import weakref
from collections.abc import Sequence
from typing import ClassVar

import torch

from tms_integrations import _memory, settings
from tms_integrations._base import arguments
from tms_integrations._offload import adoption, gradients
from tms_integrations._offload.cache import StepCache
from tms_integrations._offload.inventory import Entry, Inventory, Thing
from tms_integrations._offload.leftovers import Leftovers
from tms_integrations._offload.part import Part
from tms_integrations._offload.side_job import SideJob
from tms_integrations._torch import modes, workspaces
from tms_integrations._torch.compiler import never_compiled
from tms_integrations.errors import MemorySaverError, OutOfMemoryError, PausedMemoryError

# `start_pause` waits this long, so that the caller can first send its request to the engines.
# Once the pause runs, the caller has to wait for the GIL after each system call.
_HEAD_START_SECONDS = 0.005


class TrainerState:
    """A trainer's memory, in two parts that can travel apart. Use it from one thread at a time.

    The model's part holds parameters, buffers and gradients. The optimizer's state is needed only
    by `optimizer.step()`, so it can arrive during the forward and backward passes, and leave while
    the weights are pushed.
    """

    _by_tag: ClassVar[dict[str, "TrainerState"]] = {}

    def __init__(self, tag: str) -> None:
        self.tags = (tag, arguments.tag(f"{tag}.optimizer"))
        self._model, self._optimizer = map(Part, self.tags)
        self._things: weakref.WeakValueDictionary[int, Thing] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, gradients.UsedGradients]
        self._optimizers = weakref.WeakKeyDictionary()
        self._leftovers = Leftovers(tag)
        self._cache = StepCache()
        self._early_pause = SideJob()
        self._on_gpu = False
        self._resuming = False

    @classmethod
    def of(cls, tag: str) -> "TrainerState":
        if tag not in cls._by_tag:
            cls._by_tag[tag] = cls(tag)
        return cls._by_tag[tag]

    @property
    def model_paused(self) -> bool:
        return self._model.paused

    @property
    def optimizer_paused(self) -> bool:
        """True also while it is leaving or arriving. Call `wait()` first to rule that out."""
        return self._optimizer.leaving or self._optimizer.paused

    @property
    def size_bytes(self) -> int:
        return sum(map(_memory.size_bytes, self.tags))

    @property
    def things(self) -> list[Thing]:
        return list(self._things.values())

    def has(self, thing: object) -> bool:
        """Whether this module, optimizer or tensor was given to `offload()` under this tag."""
        return id(thing) in self._things

    def add(self, things: Sequence[Thing]) -> None:
        """Adopt what the things hold now, and from now on what they hold at each pause."""
        for other in self._by_tag.values():
            if other is not self and any(map(other.has, things)):
                raise ValueError(f"this is offloaded already, under the tag {other.tags[0]!r}")
        _memory.declare(*self.tags)
        if self._model.is_away() or self._optimizer.is_away():
            gc.collect()
            if self._things:
                raise PausedMemoryError(
                    f"cannot add to the tag {self.tags[0]!r} while it is paused. Resume it first, "
                    "or give offload() another tag"
                )
            self.resume()  # whatever was paused under this tag is gone
        with modes.no_torch_function():
            inventory = Inventory([*self._things.values(), *things])
            self._adopt(inventory, [self._model, self._optimizer])
        if self._on_gpu:
            workspaces.make_for_backward()  # now, while torch's cache is empty
        for thing in things:
            self._things[id(thing)] = thing
            if isinstance(thing, torch.optim.Optimizer) and thing not in self._optimizers:
                self._watch(thing)

    def pause(self, *, model: bool = True, optimizer: bool = True) -> None:
        """Pause the chosen parts. If that fails, those that were active still are."""
        if paused_early := self._early_pause.finish():
            _memory.record_pause_site(self.tags)
            _memory.trim()  # for what the caller has freed meanwhile
        paused_now = self._pause_active(self._parts(model, optimizer))
        self._cache.finish_freeing()
        all_paused = self._model.paused and self._optimizer.paused
        if (paused_early or paused_now) and all_paused and self._on_gpu:
            self._leftovers.check()

    def start_pause(self) -> None:
        """Pause both parts on another thread. Only `pause` and `resume` wait for it.

        If there are new tensors to adopt, it leaves all the work to `pause`.
        """
        parts = self._parts(True, True)

        def pause() -> bool:
            time.sleep(_HEAD_START_SECONDS)
            return self._pause_active(parts, may_adopt=False)

        self._early_pause.start(pause, self._on_gpu)

    def start_optimizer_pause(self) -> None:
        """Send the optimizer's state out in the background. The model can be read meanwhile.

        `pause()` waits for it, and tries again in the foreground if it has failed.
        """
        if not self._optimizer.leaving:
            self._optimizer.finish(retry=False)
            if not _memory.is_paused(self._optimizer.tag):
                self._pause([self._optimizer], background=True)

    def start_freeing_cache(self) -> None:
        """After a step, free torch's cache on another thread. The next resume gives it back."""
        if self._on_gpu:
            self._cache.start_freeing()

    def resume(
        self, *, model: bool = True, optimizer: bool = True, timeout: float = 0, late: bool = True
    ) -> None:
        """Resume the chosen parts, all or none.

        The optimizer's state may arrive after the call, unless `late` is false.
        """
        timeout = arguments.timeout(timeout)
        self._early_pause.finish()  # The caller may be a signal handler.
        self._cache.finish_freeing()
        chosen = self._parts(model, optimizer)
        for part in chosen:
            part.finish(retry=False)
        paused = [part for part in chosen if part.paused]
        # In a signal handler that has interrupted another resume, everything arrives before this
        # returns, because the interrupted call may be about to start a background transfer itself.
        interrupted, late = self._resuming, late and not self._resuming
        try:
            self._resuming = True
            if not self._resume_with_cache(paused, late):
                self._resume(paused, timeout, late)
        except MemorySaverError:
            for part in paused:
                part.finish(retry=False)
            if back := [part for part in paused if not _memory.is_paused(part.tag)]:
                self._pause(back, background=False)
            raise
        finally:
            self._resuming = interrupted
        for part in chosen:
            if part not in paused:
                part.guard.take_down()

    def wait(self) -> None:
        """Wait until no transfer is left in the background."""
        self._optimizer.is_away()

    def _parts(self, model: bool, optimizer: bool) -> list[Part]:
        _memory.declare(*self.tags)  # raises in a forked child
        return [self._model] * model + [self._optimizer] * optimizer

    def _entries(self, inventory: Inventory, part: Part) -> list[Entry]:
        return inventory.model if part is self._model else inventory.optimizer

    def _adopt(
        self, inventory: Inventory, parts: list[Part], allowed: bool = True
    ) -> dict[Part, list[torch.UntypedStorage]]:
        """Returns each part's storages that found no room."""
        self._on_gpu = inventory.on_gpu()
        device_type = "cuda" if self._on_gpu else "cpu"
        return {
            part: adoption.adopt(
                self._entries(inventory, part), part.tag, self.tags, device_type, allowed=allowed
            )
            for part in parts
        }

    def _pause_active(self, chosen: list[Part], *, may_adopt: bool = True) -> bool:
        """Returns whether any of them was active."""
        for part in chosen:
            if not part.leaving:
                part.finish(retry=False)
        active = [one for one in chosen if not (one.leaving or _memory.is_paused(one.tag))]
        if active:
            self._pause(active, background=False, may_adopt=may_adopt)
        try:
            for part in chosen:
                part.finish()
        except MemorySaverError:
            with contextlib.suppress(MemorySaverError):
                self._resume(active, 0, late=True)
            raise
        return bool(active)

    def _pause(self, parts: list[Part], *, background: bool, may_adopt: bool = True) -> None:
        with modes.no_torch_function():
            if self._model in parts:
                gradients.drop_finished(list(self._optimizers.items()))
            self.start_freeing_cache()
            inventory = Inventory(self._things.values())
            homeless = self._adopt(inventory, parts, may_adopt)
            copies = {part: {one: one.cpu() for one in homeless[part]} for part in parts}
            if self._model in parts:
                for bucket in inventory.scratch:
                    bucket.zero_()  # chunks of zeros are neither copied nor stored
            for part in parts:
                self._guard(part, inventory, homeless[part])
            plan = {part.tag: settings.BACKUP.get() for part in parts}
            pause = functools.partial(_memory.pause, plan)
            if background and parts[0].is_fully_guarded() and not any(homeless.values()):
                start = functools.partial(_memory.pause_async, plan, options=_in_background())
                parts[0].start(start, pause, leaving=True)
                return
        try:
            pause()
        finally:
            for part in parts:
                if _memory.is_paused(part.tag):
                    part.park(copies[part])
                    if not part.guard.is_up:  # A signal handler's resume has taken it down.
                        self._guard(part, inventory, homeless[part])
                elif not part.paused:
                    part.guard.take_down()
        if any(homeless.values()):
            _memory.trim()

    def _guard(
        self, part: Part, inventory: Inventory, homeless: list[torch.UntypedStorage]
    ) -> None:
        held = {*adoption.adopted_by(part.tag), *homeless, *part.parked}
        entries = (*inventory.model, *inventory.optimizer)
        tensors = [one.tensor for one in entries if not held.isdisjoint(one.storages)]
        with modes.no_torch_function():
            part.guard.put_up(tensors, inventory.entry_points if part is self._model else [])

    def _resume(self, parts: list[Part], timeout: float, late: bool) -> None:
        deadline = time.monotonic() + timeout
        for part in parts:
            part.finish(retry=False)
            left = max(0.0, deadline - time.monotonic())
            resume = functools.partial(_memory.resume, [part.tag], timeout=left)
            if part is self._optimizer and late and self._optimizer_can_arrive_late():
                start = functools.partial(
                    _memory.resume_async, [part.tag], options=_in_background()
                )
                part.start(start, resume, leaving=False)
            else:
                resume()
                part.unpark()
                part.guard.take_down()

    def _resume_with_cache(self, parts: list[Part], late: bool) -> bool:
        """Returns False unless the whole trainer is to come back, and has found room at once.

        While the model is on the link, the cache is refilled and the optimizer's state is queued.
        """
        if parts == [self._model, self._optimizer] and self._cache.is_due(self.size_bytes):
            self._model.start_resume()
            with contextlib.suppress(OutOfMemoryError), self._cache.refilled():
                self._resume([self._optimizer, self._model], 0, late)
                return True
        return False

    def _optimizer_can_arrive_late(self) -> bool:
        # The replay of a captured step would read the state without asking anyone.
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        capturable = any(group.get("capturable") for group in groups)
        return not capturable and self._optimizer.fits() and self._optimizer.is_fully_guarded()

    def _watch(self, optimizer: torch.optim.Optimizer) -> None:
        used = self._optimizers[optimizer] = gradients.UsedGradients()

        def before_step(*_: object) -> None:
            self._model.require("step the optimizer")
            self._optimizer.require("step the optimizer")

        def after_step(stepped: torch.optim.Optimizer, *_: object) -> None:
            used.record_step(stepped)
            self._cache.stepped = True

        def before_state_dict(*_: object) -> None:
            self._optimizer.require("save or load the optimizer's state")

        optimizer.register_step_pre_hook(never_compiled(before_step))
        optimizer.register_step_post_hook(never_compiled(after_step))
        optimizer.register_state_dict_pre_hook(before_state_dict, prepend=True)
        optimizer.register_load_state_dict_pre_hook(before_state_dict, prepend=True)


def _in_background() -> _memory.Options:
    return _memory.Options.from_settings()._replace(background=True)
