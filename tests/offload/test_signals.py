"""Ctrl-C, and a signal handler that resumes the trainer, before each line of a pause or resume."""

import contextlib
import itertools
import linecache
import sys

import pytest
import torch

from tests.offload.training import with_known_state
from tests.support import MiB, holds
from tms_integrations import _memory, offload
from tms_integrations._offload import state_of

pytestmark = pytest.mark.cuda
FILES = ("cache", "guard", "holders", "part", "side_job", "state")


@contextlib.contextmanager
def signalled(line, handler):
    """Calls `handler` before that many lines have run. Yields a list that then holds the place."""
    lines, places, previous = itertools.count(), [], {}

    def trace(frame, event, _):
        package, _, module = frame.f_globals["__name__"].rpartition(".")
        if not (package.startswith("tms_integrations") and module in FILES):
            return None
        # A trace function that raises at the end of a `with` block makes Python skip its exit, and
        # from 3.12 on so does one inside a comprehension. A real signal does neither.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        repeated = previous.get(frame.f_code) == frame.f_lineno
        previous[frame.f_code] = frame.f_lineno
        if event == "line" and not (repeated or text.startswith("with ")) and next(lines) == line:
            places.append(f"{module}.py:{frame.f_lineno}")
            handler()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield places
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("call", ["pause", "resume"])
@pytest.mark.parametrize("handler", ["interrupt", "resume", "save"])
def test_the_trainer_stays_whole(tag, call, handler):
    parameter, optimizer, state, data = with_known_state("cuda", 4096)
    weights, trainer = parameter.detach().cpu(), offload(optimizer, tag=tag)

    def handle():
        if handler == "interrupt":
            raise KeyboardInterrupt
        trainer.resume()
        assert handler == "resume" or holds(state, data)

    for line in itertools.count():
        torch.empty(24 * MiB, dtype=torch.uint8, device="cuda")  # so that there is a cache
        optimizer.step()
        if call == "resume":
            trainer.pause()
        with signalled(line, handle) as places:
            getattr(trainer, call)()
        assert torch._C._is_torch_function_enabled(), places
        trainer.pause()
        assert all(map(_memory.is_paused, state_of(trainer).tags)), places
        assert all(hasattr(one, "_tms_guard") for one in (parameter, state)), places
        trainer.resume()
        assert holds(state, data) and holds(parameter.detach(), weights), places
        assert (type(state), type(parameter)) == (torch.Tensor, torch.nn.Parameter), places
        if not places:
            break
    assert line > 50
