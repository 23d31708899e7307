"""Replicas as actors of a local Ray, on loopback."""

import os
import sys
import time
from types import SimpleNamespace

import pytest

from tests.rlhf import doubles, local_ray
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
    with local_ray.running() as ray:
        yield ray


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


class Sampler(LLM):
    """Takes any weights. Each log-probability that it gives is their sum."""

    def __init__(self):
        super().__init__(0)
        self.double.weights, self.double.shapes = {}, {}

    def generate(self, prompts, sampling, use_tqdm):
        assert not self.double.broken
        total = sum(float(one.double().sum()) for one in self.double.weights.values())
        return [SimpleNamespace(outputs=self._sample(sampling, total)) for _ in prompts]

    def _sample(self, sampling, logprob):
        outputs = []
        for token in range(48, 48 + sampling["n"]):  # Some are digits.
            count, step = sampling["max_tokens"], {token: SimpleNamespace(logprob=logprob)}
            fields = {"token_ids": [token] * count, "logprobs": [step] * count}
            outputs.append(SimpleNamespace(**fields, finish_reason="length"))
        return outputs


def test_the_example_pushes_each_step_to_both_replicas(ray, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    import ray_fsdp2 as example

    class Trainer(example.Trainer):
        def step(self, samples):
            """In place of the gap: how far the replicas' sums are from that of the last push."""
            pushed = vars(self).get("pushed", 0.0)
            gap = max(abs(prompt[0].logprobs[0] - pushed) for prompt in samples)
            super().step(samples)
            self.trainer.resume()
            whole = [one.full_tensor().bfloat16() for one in self.model.state_dict().values()]
            self.trainer.pause()
            self.pushed = sum(float(one.double().sum()) for one in whole)
            return [(self.pushed, gap)]

    monkeypatch.setattr(example, "Trainer", Trainer)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    monkeypatch.setattr(example.task, "RANDOM_SHAPE", example.task.RANDOM_SHAPE | shape)
    path = example.task.write_random_model(str(tmp_path / "model"))
    steps = example.train(Sampler, path, 3, 1e-2, gpus_per_bundle=0, checkpoint_dir=tmp_path)
    sums, gaps = zip(*steps, strict=True)
    assert len(set(sums)) == 3 and max(gaps) < 1e-6
