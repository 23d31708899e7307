"""Keeps torch.compile out of our functions. Checked on torch 2.11 and 2.14."""

import atexit
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch

from tms_integrations._torch.lifetime import immortalize

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")


def never_compiled(function: F) -> F:
    """`torch.compiler.disable`, without the seconds that importing the compiler takes."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    function._torchdynamo_disable_msg = "it changes where memory comes from"  # type: ignore[attr-defined]
    return function


class _Block(contextlib.ContextDecorator):
    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._make = make

    def _recreate_cm(self) -> "_Block":  # for each call of a function that it decorates
        return _Block(self._make)

    @never_compiled
    def __enter__(self) -> None:
        self._inner = self._make()
        _entered.add(self)
        self._inner.__enter__()

    @never_compiled
    def __exit__(self, *failure: Any) -> bool | None:
        return self._inner.__exit__(*failure)


# A block that is still open at exit is never ended, because the modules that it needs may be gone.
_entered: weakref.WeakSet[_Block] = weakref.WeakSet()
atexit.register(lambda: immortalize([*_entered]))


def never_compiled_block(generator: Callable[P, Iterator[None]]) -> Callable[P, _Block]:
    """`contextlib.contextmanager`, whose start and end are never compiled."""
    make = contextlib.contextmanager(generator)

    @never_compiled
    @functools.wraps(generator)
    def block(*args: P.args, **kwargs: P.kwargs) -> _Block:
        return _Block(functools.partial(make, *args, **kwargs))

    return block
