"""Release, resume, push and the step that joins them."""

import itertools
import logging

import pytest

from tests.rlhf.doubles import ALL, SGLang, Vllm, assert_holds, make_weights
from tms_integrations.rlhf import Completion, Rollout, RolloutError


def test_a_step_frees_the_gpu_and_ends_serving_the_new_weights(engine):
    rollout = Rollout(engine.url)
    weights = make_weights(0)
    for _ in range(3):
        with rollout.step(weights):
            assert engine.released >= {"weights", "kv_cache"}
            assert not engine.admitting
            for tensor in weights.values():
                tensor.add_(1)
        assert_holds(engine, weights)
        assert engine.admitting and not engine.released
        assert rollout.states[0].serving
    assert engine.backups == 0


def test_the_kv_cache_stays_released_during_the_push(engine):
    seen = []
    engine.before[engine.load_route] = lambda: seen.append(set(engine.released))
    with Rollout(engine.url).step(make_weights(1)):
        pass
    assert [released - {"cuda_graph"} for released in seen] == [{"kv_cache"}]


def test_last_step_has_the_size_of_the_engines(serve, cpu_ipc):
    rollout = Rollout([serve(SGLang({})).url, serve(SGLang({}, ranks=2)).url])
    with rollout.step(make_weights(1)):
        pass
    sizes = [rollout.last_step[phase].bytes for phase in ("release engines", "resume engines")]
    assert sizes == [3 * len(ALL) * 1000] * 2


def test_the_source_is_read_when_the_block_ends(engine):
    latest = []
    with Rollout(engine.url).step(lambda: latest[-1]):
        latest.append(make_weights(1))
    assert_holds(engine, make_weights(1))


def test_the_block_may_push_by_itself(engine):
    rollout = Rollout(engine.url)
    with rollout.step():
        rollout.update_weights(make_weights(1))
        assert "kv_cache" in engine.released and not engine.admitting
    assert engine.admitting
    assert_holds(engine, make_weights(1))


def test_a_step_that_never_pushes_serves_only_kept_weights(engine):
    rollout = Rollout(engine.url)
    with rollout.step(keep_weights=True):
        pass
    assert engine.admitting and engine.backups == 1
    with pytest.raises(RolloutError, match="before new weights are pushed"), rollout.step():
        pass
    assert not engine.admitting


def test_a_step_that_drops_and_pushes_nothing_needs_no_transport(serve):
    engine = serve(Vllm(make_weights(0), backend=None))
    with Rollout(engine.url).step(keep_weights=True):
        assert "weights" in engine.released
    assert engine.admitting


def test_a_push_to_a_serving_engine_drains_it_and_drops_its_cache(engine):
    Rollout(engine.url).update_weights(make_weights(1))
    assert engine.calls.index(engine.drain_route) < engine.calls.index(engine.begin_route)
    assert engine.admitting and not engine.stale_cache
    assert_holds(engine, make_weights(1))


@pytest.mark.parametrize("order", list(itertools.permutations(sorted(ALL))), ids="+".join)
def test_tags_go_and_come_in_any_order_and_twice(engine, order):
    rollout = Rollout(engine.url)
    for tag in order:
        rollout.release_memory_occupation([tag])
        rollout.release_memory_occupation(tag)
    assert rollout.states[0].released == ALL and engine.released >= {"weights", "kv_cache"}
    for tag in order:
        assert not engine.admitting
        rollout.resume_memory_occupation([tag])
        rollout.resume_memory_occupation(tag)
    assert engine.admitting and rollout.states[0].released == set()
    assert_holds(engine, make_weights(0))


def test_weights_alone_can_be_dropped_and_replaced(engine):
    rollout = Rollout(engine.url)
    rollout.release_memory_occupation("weights", keep_weights=False)
    rollout.resume_memory_occupation("weights")
    assert not engine.admitting
    rollout.update_weights(make_weights(1))
    assert engine.admitting


@pytest.mark.parametrize("resumed", [None, "weights", "kv_cache"])
def test_a_request_to_a_released_or_half_resumed_engine_is_refused(engine, resumed):
    rollout = Rollout(engine.url)
    rollout.release_memory_occupation()
    if resumed:
        rollout.resume_memory_occupation(resumed)
    with pytest.raises(RolloutError, match=r"has released .*call resume_memory_occupation\(\)"):
        rollout.generate([[1]], max_new_tokens=1)
    assert engine.generate_route not in engine.calls
    rollout.resume_memory_occupation()
    assert rollout.generate([[1], [7]], max_new_tokens=2, top_p=0.5) == [
        Completion([2, 3], [-0.5, -0.5]),
        Completion([8, 9], [-0.5, -0.5]),
    ]
    assert engine.sampling == {"top_p": 0.5}


def test_sglang_without_a_backup_needs_a_push_after_a_release(serve, cpu_ipc):
    engine = serve(SGLang(make_weights(0), backup=False))
    rollout = Rollout(engine.url)
    with pytest.raises(RolloutError, match="--enable-weights-cpu-backup"):
        rollout.release_memory_occupation(keep_weights=True)
    assert engine.admitting
    rollout.release_memory_occupation()
    with pytest.raises(RolloutError, match=r"call update_weights\(\) and then resume"):
        rollout.resume_memory_occupation()
    rollout.update_weights(make_weights(1))
    rollout.resume_memory_occupation()
    assert engine.admitting


def test_sglang_without_the_plugin_keeps_its_backup(serve):
    engine = serve(SGLang(make_weights(0), plugin=False))
    rollout = Rollout(engine.url)
    rollout.release_memory_occupation(keep_weights=False)
    rollout.resume_memory_occupation()
    assert engine.admitting


def test_vllm_says_that_graphs_alone_free_nothing(serve, caplog):
    with caplog.at_level(logging.WARNING, "tms_integrations"):
        Rollout(serve(Vllm({})).url).release_memory_occupation("cuda_graph")
    assert "only together with 'kv_cache' or 'weights'" in caplog.text


def test_vllm_found_asleep_is_not_trusted_until_a_push(serve, cpu_ipc):
    engine = serve(Vllm(make_weights(0)))
    engine.sleep(2)
    rollout = Rollout(engine.url)
    with pytest.raises(RolloutError, match="undefined"):
        rollout.resume_memory_occupation()
    with rollout.step(make_weights(1)):
        pass
    assert engine.admitting


@pytest.mark.parametrize("in_flight", ["wait", "abort"])
def test_running_requests_are_waited_for_or_aborted(serve, in_flight):
    sglang, vllm = serve(SGLang({})), serve(Vllm({}))
    Rollout([sglang.url, vllm.url], in_flight=in_flight).release_memory_occupation()
    assert vllm.pause_mode == in_flight
    waited = sglang.calls.index("flush_cache") < sglang.calls.index("pause_generation")
    assert waited == (in_flight == "wait")


@pytest.mark.parametrize(
    ("kind", "setup", "remedy"),
    [
        (SGLang, {"enable_memory_saver": False}, "--enable-memory-saver"),
        (SGLang, {"dp_size": 2, "plugin": False}, "dp_size"),
        (Vllm, {"sleep_mode": False}, "--enable-memory-saver"),
        (Vllm, {"backend": None}, "--weight-transfer-config"),
        (Vllm, {"backend": "nccl"}, "--weight-transfer-config"),
        (Vllm, {"insecure": False}, "VLLM_ALLOW_INSECURE_SERIALIZATION=1"),
    ],
)
def test_a_step_that_cannot_work_is_refused_before_anything_is_dropped(
    serve, cpu_ipc, kind, setup, remedy
):
    fit, unfit = serve(kind({})), serve(kind({}, **setup))
    with pytest.raises(RolloutError, match=remedy) as caught, Rollout([fit.url, unfit.url]).step():
        pytest.fail("the block ran")
    assert list(caught.value.failures) == [1]
    assert fit.admitting and unfit.admitting
