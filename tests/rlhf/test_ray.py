"""Replicas as actors of a local Ray, on loopback."""

import os
import sys
import tempfile
import time
from types import SimpleNamespace

import pytest

from tests.conftest import python_environment
from tests.rlhf import doubles
from tests.rlhf.doubles import assert_holds, make_weights
from tms_integrations.rlhf import EngineActor, Rollout, RolloutError, _ray


class LLM:
    """The shape of `vllm.LLM`, over the double. It stands in for the `vllm` module too."""

    def __init__(self, seed):
        envs = SimpleNamespace(VLLM_ALLOW_INSECURE_SERIALIZATION=True)
        sys.modules["vllm"] = SimpleNamespace(envs=envs, SamplingParams=dict)
        self.double = doubles.Vllm(make_weights(seed))
        config = SimpleNamespace(
            parallel_config=SimpleNamespace(
                world_size=1,
                distributed_executor_backend="uni",
                data_parallel_index=0,
                data_parallel_size=1,
            ),
            weight_transfer_config=SimpleNamespace(backend="ipc"),
            model_config=SimpleNamespace(enable_sleep_mode=True),
            load_config=SimpleNamespace(load_format="auto"),
        )
        self.llm_engine = SimpleNamespace(
            engine_core=None,
            vllm_config=config,
            is_sleeping=lambda: not self.double.admitting,
            has_unfinished_requests=lambda: False,
            reset_encoder_cache=lambda: None,
        )

    def __getattr__(self, route):
        if not route.endswith(("weight_update", "update_weights", "transfer_engine")):
            raise AttributeError(route)
        return lambda body=None: self.double.handle(route, {}, body or {})

    def sleep(self, level, mode="abort"):
        self.double.handle("sleep", {"level": level}, {})

    def wake_up(self, tags):
        return self.double.handle("wake_up", {"tags": tags and tags[0]}, {})["status"] == "awake"

    def collective_rpc(self, method, kwargs):
        return self.double.handle("collective_rpc", {}, {"method": method, "kwargs": kwargs})[
            "results"
        ]

    def update_weight_version(self, label):
        self.double.update_weight_version(label)

    def reset_prefix_cache(self, reset_connector):
        return self.double.reset_prefix_cache(True)["success"]

    def generate(self, prompts, sampling, use_tqdm):
        pid = os.getpid()
        logprobs = [{pid: SimpleNamespace(logprob=-1.0)}]
        output = SimpleNamespace(token_ids=[pid], logprobs=logprobs, finish_reason="length")
        return [SimpleNamespace(outputs=[output]) for _ in prompts]


class Actor(EngineActor):
    def snapshot(self):
        double = self.engine.double
        return SimpleNamespace(weights=double.weights, admitting=double.admitting)

    def broken(self):
        return self.engine.double.broken

    def fail(self, route):
        self.engine.double.fail(route)

    def stall(self, seconds):
        time.sleep(seconds)


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        # Without these, Ray finds its address through a public one, and reports usage.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
        patch.setenv("RAY_JEMALLOC_LIB_PATH", "")  # it cannot load beside the fake driver
        patch.setenv("HOME", folder)  # Ray saves a token there
        patch.setenv("PYTHONPATH", python_environment()["PYTHONPATH"])
        ray = pytest.importorskip("ray")
        # The API server asks cloud metadata services where it runs, even with reporting off.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *args, **kwargs: None)
        ray.init(
            address="local",
            num_cpus=1,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=80 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        yield ray
        ray.shutdown()


@pytest.fixture(scope="module")
def actors(ray):
    actors = [ray.remote(num_cpus=0)(Actor).remote(LLM, seed=0) for _ in range(2)]
    yield actors
    assert ray.get([actor.broken.remote() for actor in actors]) == [[], []]


@pytest.mark.parametrize("transport", ["disk", pytest.param("auto", marks=pytest.mark.cuda)])
def test_a_step_fails_on_one_actor_and_is_retried(ray, actors, tmp_path, transport):
    rollout = Rollout(actors, transport=transport, checkpoint_dir=tmp_path, bucket_size=8192)
    route = "reload_weights" if transport == "disk" else "update_weights"
    ray.get(actors[1].fail.remote(route))
    with pytest.raises(RolloutError) as caught, rollout.step(make_weights(1)):
        pass
    assert f"replica 1 (Ray actor): {route} met a gremlin" in str(caught.value)
    good, bad = ray.get([actor.snapshot.remote() for actor in actors])
    assert good.admitting and not bad.admitting
    assert_holds(good, make_weights(1))

    with rollout.step(make_weights(2)):
        pass
    for snapshot in ray.get([actor.snapshot.remote() for actor in actors]):
        assert_holds(snapshot, make_weights(2))
    pids = {each.token_ids[0] for each in rollout.generate([[1]] * 4, max_new_tokens=1)}
    assert len(pids - {os.getpid()}) == 2


def test_an_actor_on_another_host_needs_a_folder(actors, monkeypatch):
    monkeypatch.setattr(_ray, "_host_identity", lambda: "elsewhere")
    with pytest.raises(RolloutError, match="checkpoint_dir"):
        Rollout(actors).update_weights(make_weights(1))


def test_a_slow_actor_and_a_dead_one(ray, actors):
    doomed = ray.remote(num_cpus=0)(EngineActor).remote(LLM, 0)
    rollout = Rollout([doomed, actors[0]])
    ray.kill(doomed)
    with pytest.raises(RolloutError) as caught:
        for _ in range(1000):  # the kill takes effect in its own time
            rollout.generate([[1], [2]], max_new_tokens=1)
    assert list(caught.value.failures) == [0]

    stalled = actors[0].stall.remote(2)
    with pytest.raises(RolloutError, match=r"timeout of 0\.1 s"):
        Rollout(actors[0], timeout=0.1)
    ray.get(stalled)


def test_another_kind_of_actor_is_refused(ray):
    with pytest.raises(TypeError, match="not an EngineActor"):
        Rollout(ray.remote(num_cpus=0)(type("Other", (), {})).remote())
