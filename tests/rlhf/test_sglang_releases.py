"""The client against a double of SGLang 0.5.12, which has no sessions and no /ready."""

import pytest

from tests.rlhf.doubles import Refusal, SGLang, assert_holds, make_weights
from tms_integrations.rlhf import Rollout, RolloutError
from tms_integrations.sglang._commands import decode

pytestmark = pytest.mark.usefixtures("cpu_ipc")


class Oldest(SGLang):
    def __init__(self, **options):
        super().__init__(make_weights(0), **{"version": "0.5.12"} | options)
        self.noted_pause = False

    def handle(self, route, query, body):
        if route in ("ready", "begin_weight_update", "end_weight_update"):
            raise Refusal("Not Found", 404)
        return super().handle(route, query, body)

    def set_internal_state(self, server_args):
        name, arguments = decode(server_args)
        if name == "note_pause":
            self.noted_pause = arguments["paused"]
        elif name == "end_push":
            self.end_session()
        else:
            return super().set_internal_state(server_args)
        return [True]

    def server_info(self):
        info = super().server_info()
        for rank in info["internal_states"][0].get("memory_saver", {}).get("ranks", ()):
            rank["paused"] = self.noted_pause
        return info

    def resume_memory_occupation(self, tags):
        if not (self.plugin or self.released.issuperset(tags)):
            self.broken.append("resumed an active tag")
        super().resume_memory_occupation(tags)

    def update_weights_from_tensor(self, serialized_named_tensors, disable_draft_model, **_):
        assert disable_draft_model
        for pairs in self.opened(serialized_named_tensors):
            self.load(pairs)
        return {"success": True}


def test_a_step_is_verified_and_a_partial_push_is_not_served(serve):
    engine = serve(Oldest())
    partial = list(make_weights(1).items())[:1]
    with pytest.raises(RolloutError, match="undefined"), Rollout(engine.url).step(partial):
        pass
    assert not engine.admitting
    with Rollout(engine.url).step(make_weights(2)):
        pass
    assert_holds(engine, make_weights(2))
    assert engine.admitting


def test_another_trainer_learns_that_the_engine_is_paused(serve):
    engine = serve(Oldest())
    engine.fail("release_memory_occupation")
    with pytest.raises(RolloutError):
        Rollout(engine.url).release_memory_occupation()
    second = Rollout(engine.url)
    assert not second.states[0].serving
    second.resume_memory_occupation()
    assert engine.admitting and Rollout(engine.url).states[0].serving


def test_without_the_plugin_it_takes_a_push(serve):
    engine = serve(Oldest(plugin=False))
    Rollout(engine.url).update_weights(make_weights(1))
    assert_holds(engine, make_weights(1))


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"plugin": False}, "tms-integrations doctor"),
        ({"pp_size": 2}, "tensor parallelism alone"),
        ({"version": "0.5.11", "plugin": False}, "needs SGLang 0.5.12"),
    ],
)
def test_what_a_release_cannot_do_is_refused_before_it_is_paused(serve, options, remedy):
    engine = serve(Oldest(**options))
    with pytest.raises(RolloutError, match=remedy), Rollout(engine.url).step(make_weights(1)):
        pytest.fail("the block ran")
    assert engine.admitting and not engine.released
