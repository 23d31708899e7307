"""The client against doubles of an old vLLM, and of a server that has only some replicas."""

import pytest

from tests.rlhf import doubles
from tests.rlhf.doubles import assert_holds, make_weights
from tms_integrations._engines.client.http import Server
from tms_integrations._engines.client.protocol import Group
from tms_integrations.rlhf import Rollout, RolloutError
from tms_integrations.vllm import _releases
from tms_integrations.vllm.client import ServerClient


class Oldest(doubles.Vllm):
    """It has only the oldest release's routes, and some of those answer nothing."""

    release = "0.24.0"

    def handle(self, route, query, body):
        if f"/{route}" not in _releases.routes(_releases.OLDEST):
            raise doubles.Refusal("Not Found", 404)
        reply = super().handle(route, query, body)
        return None if route in ("sleep", "wake_up", "reset_prefix_cache") else reply


def test_the_oldest_release_takes_steps_and_pushes(serve, cpu_ipc):
    engine = serve(Oldest(make_weights(0), ranks=2))
    rollout = Rollout(engine.url)
    with rollout.step(make_weights(1)):
        assert engine.released == {"weights", "kv_cache"}
    rollout.update_weights(make_weights(2))
    assert_holds(engine, make_weights(2))
    rollout.release_memory_occupation("kv_cache")
    assert engine.released == {"kv_cache"} and not engine.admitting
    rollout.resume_memory_occupation()
    assert engine.admitting


def test_without_the_plugin_it_refuses_to_release_weights_after_the_cache(serve):
    engine = serve(Oldest(make_weights(0), plugin=False))
    rollout = Rollout(engine.url)
    rollout.release_memory_occupation("kv_cache")
    with pytest.raises(RolloutError, match=r"0\.24\.0 cannot release its weights"):
        rollout.release_memory_occupation("weights")
    rollout.resume_memory_occupation()
    assert engine.admitting


@pytest.mark.parametrize(
    ("release", "plugin", "reason"),
    [("0.23.0", True, "needs 0.24 or later"), ("0.28.0", False, "its own CUDA IPC handles")],
)
def test_what_a_release_cannot_do_is_refused_first(serve, cpu_ipc, release, plugin, reason):
    engine = serve(Oldest(make_weights(0), ranks=2, plugin=plugin))
    engine.release = release
    with (
        pytest.raises(RolloutError, match=reason),
        Rollout(engine.url, transport="ipc").step(make_weights(1)),
    ):
        pytest.fail("the block ran")
    assert engine.admitting and "sleep" not in engine.calls


class LastTwoOfSixReplicas(doubles.Vllm):
    """A server in hybrid load balancing. Each replica has one worker."""

    def get_world_size(self):
        return {"world_size": 6}

    def server_info(self, config_format):
        info = super().server_info(config_format)
        info["vllm_config"]["parallel_config"].update(
            data_parallel_size=6,
            data_parallel_hybrid_lb=True,
            data_parallel_rank=4,
            data_parallel_size_local=2,
        )
        return info

    def handle(self, route, query, body):
        reply = super().handle(route, query, body)
        if body.get("method") == "memory_saver_command":
            for state in reply["results"]:
                state["index"] += 4
        return reply

    def opened(self, update_info):
        assert not any(update_info[:4])
        return super().opened(update_info[4:])

    def init_weight_transfer_engine(self, init_info):
        self.init_info = init_info
        return {"message": ""}


@pytest.mark.parametrize("plugin", [True, False])
def test_handles_are_made_only_for_the_replicas_behind_a_server(serve, cpu_ipc, plugin):
    engine = serve(LastTwoOfSixReplicas(make_weights(0), ranks=2, plugin=plugin))
    Rollout(engine.url).update_weights(make_weights(1))
    assert_holds(engine, make_weights(1))


@pytest.mark.parametrize("plugin", [True, False])
def test_those_replicas_are_an_nccl_group_of_their_own_with_the_plugin(serve, plugin):
    engine = serve(LastTwoOfSixReplicas({}, ranks=2, backend="nccl", plugin=plugin))
    client = ServerClient(Server(engine.url, api_key=None, admin_api_key=None, timeout=30))
    assert (client.describe().nccl_obstacle is None) == plugin
    client.join(Group("127.0.0.1", 1, 3, "group"))
    assert engine.init_info["rank_offset"] + 4 == 1
