"""The schedulers of --use-ray, as actors of a local Ray that was started before the settings."""

import sys
from types import SimpleNamespace

import pytest

from tests.rlhf import local_ray
from tms_integrations import sglang as plugin
from tms_integrations.sglang import _plugin


@pytest.fixture
def ray():
    with local_ray.running() as ray:
        yield ray


def test_a_scheduler_actor_gets_the_plugins_and_the_settings(ray, monkeypatch):
    @ray.remote
    class SchedulerActor:
        def __new__(cls, *args, **kwargs):
            """Stands in for SGLang in the actor's process, before any `__init__` runs."""
            import sys
            import types

            actor = super().__new__(cls)
            actor.events = []
            loader = types.SimpleNamespace(load_plugins=lambda: actor.events.append("plugins"))
            sys.modules["sglang.srt.plugins"] = loader
            return actor

        def __init__(self, tp_rank):
            import os

            self.events.append((tp_rank, os.environ.get("TMS_HOST_LIMIT")))

        def get_info(self):
            return self.events

    def start():
        return ray.get(SchedulerActor.options(num_cpus=0).remote(tp_rank=3).get_info.remote())

    def launch(**arguments):
        _plugin._Hooks(plugin._SUPPORT).before_launch(lambda _: None, SimpleNamespace(**arguments))

    monkeypatch.setenv("TMS_HOST_LIMIT", "7GiB")
    module = SimpleNamespace(SchedulerActor=SchedulerActor)
    monkeypatch.setitem(sys.modules, "sglang.srt.ray.scheduler_actor", module)
    launch(enable_memory_saver=False)
    assert start() == [(3, None)]
    launch(enable_memory_saver=True)
    assert start() == ["plugins", (3, "7GiB")]
