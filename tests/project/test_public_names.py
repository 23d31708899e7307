"""A program written against a release keeps working, and no name becomes public by accident."""

import importlib
import inspect
import json
from pathlib import Path

import pytest

from tests.project.surface import surface, things

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
PUBLIC = {
    "tms_integrations": """BackupError MemorySaverError OutOfMemoryError PausedMemoryError
        TorchMemorySaver TorchMemorySaverAdapter configure_subprocess deferred offload
        torch_memory_saver""",
    "tms_integrations.rlhf": "Completion EngineActor ReplicaState Rollout RolloutError Tag",
    "tms_integrations.compat": "install",
    "tms_integrations.trainers": "",
}


def accepts_every_call(now, released):
    def positional(parameters):
        return [one for one in parameters if not one.startswith("* ")]

    added = [one for one in now if one not in released]
    return (
        set(released) <= set(now)
        and positional(now)[: len(positional(released))] == positional(released)
        and all("=" in one for one in added)
    )


def test_every_released_name_takes_the_calls_that_it_took():
    now = surface()
    assert [name for name in RELEASED if name not in now] == []
    changed = {
        name: now[name]
        for name, released in RELEASED.items()
        if released is not None and not accepts_every_call(now[name], released)
    }
    assert changed == {}


@pytest.mark.parametrize(
    "now", [["b=1", "a"], ["a", "b=2"], ["a", "* b=1"], ["a", "c=0", "b=1"], ["a", "b=1", "* c"]]
)
def test_a_breaking_change_is_noticed(now):
    assert not accepts_every_call(now, ["a", "b=1"])


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_the_promised_ones(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(hasattr(module, public) for public in module.__all__)


def test_every_public_call_has_a_docstring():
    calls = (item for item in things() if inspect.isfunction(item[1]) or inspect.isclass(item[1]))
    assert [path for path, call in calls if not (path.endswith("__") or call.__doc__)] == []
