"""What `Rollout` makes of the plugin's knowledge, and what it does where there is no plugin."""

import asyncio

import numpy as np
import pytest
import torch

from tests.rlhf.doubles import SGLang, Vllm, assert_holds, make_weights
from tms_integrations.rlhf import Rollout, RolloutError


def prefixed(weights):
    return {f"base_model.model.{name}": tensor for name, tensor in weights.items()}


def version_of(rollout):
    return rollout.generate([[1]], max_new_tokens=1)[0].weights_version


@pytest.mark.parametrize("transport", ["ipc", "disk"])
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (make_weights(1, count=3), r"leaves 3 parameters undefined.*layer3\.weight.*keep_weights"),
        (prefixed(make_weights(1)), r"none of the 6 .*base_model.*LoRA.*6 parameters undefined"),
    ],
    ids=["half", "prefixed"],
)
def test_a_bad_first_push_is_refused(engine, tmp_path, transport, weights, message):
    rollout = Rollout(engine.url, transport=transport, checkpoint_dir=tmp_path)
    with pytest.raises(RolloutError, match=message) as caught, rollout.step(weights):
        pass
    assert not engine.admitting and not caught.value.states[0].weights_valid
    with rollout.step(make_weights(2)):
        pass
    assert_holds(engine, make_weights(2))
    assert version_of(rollout) == 1


def test_a_push_that_loads_nothing_onto_kept_weights_fails_and_leaves_them_valid(engine):
    rollout = Rollout(engine.url)
    with (
        pytest.raises(RolloutError, match="none of the 6") as caught,
        rollout.step(prefixed(make_weights(1)), keep_weights=True),
    ):
        pass
    assert caught.value.states[0].weights_valid and not engine.admitting
    rollout.resume_memory_occupation()
    assert version_of(rollout) == 0


def test_unused_names_get_one_warning_for_all_replicas_and_steps(engine, serve, warned):
    other = serve(SGLang(make_weights(0)))
    rollout = Rollout([engine.url, other.url])
    for seed in (1, 2):
        rollout.update_weights(make_weights(seed) | {"value_head\x1b[2J": torch.ones(2)})
    (warning,) = warned()
    assert r"1 pushed tensors were not loaded: value_head\x1b[2J" in warning
    assert_holds(engine, make_weights(2))


def test_strict_makes_that_an_error(engine):
    rollout = Rollout(engine.url, strict=True)
    with pytest.raises(RolloutError, match="not loaded: value_head"):
        rollout.update_weights(make_weights(1) | {"value_head": torch.ones(2)})
    assert not engine.admitting
    rollout.update_weights(make_weights(1))
    assert engine.admitting


@pytest.mark.parametrize("keep", [False, True])
def test_a_new_rollout_finds_what_a_dead_trainer_left(engine, keep):
    first = Rollout(engine.url)
    first.update_weights(make_weights(1))
    first.release_memory_occupation(keep_weights=keep)
    second = Rollout(engine.url)
    (state,) = second.states
    assert not state.serving and state.weights_valid == keep
    assert state.released >= {"weights", "kv_cache"}
    if keep:
        second.resume_memory_occupation()
        assert version_of(second) == 1
    with second.step(make_weights(2)):
        pass
    assert version_of(second) == version_of(first) == 2


def test_a_new_rollout_knows_what_a_broken_push_has_overwritten(engine):
    def source():
        yield from list(make_weights(1).items())[:3]
        raise OSError

    with pytest.raises(OSError):
        Rollout(engine.url, bucket_size=4096).update_weights(source())
    rollout = Rollout(engine.url)
    assert not rollout.states[0].weights_valid
    with pytest.raises(RolloutError, match=r"lacks 2 tensors.*layer0\.weight"):
        rollout.update_weights(list(make_weights(2).items())[2:])


def test_generate_refuses_weights_that_someone_else_has_dropped(engine):
    rollout = Rollout(engine.url)
    engine.drop_weights()
    with pytest.raises(RolloutError, match="undefined"):
        rollout.generate([[1]], max_new_tokens=1)
    assert engine.generate_route not in engine.calls
    engine.broken.clear()  # It did admit requests, but not ours.


def test_a_replica_that_missed_a_push_gets_the_others_version(engine, serve):
    late = serve(Vllm(make_weights(0)))
    Rollout(engine.url).update_weights(make_weights(1))
    rollout = Rollout([engine.url, late.url])
    rollout.update_weights(make_weights(2))
    completions = rollout.generate([[1], [2]], max_new_tokens=1)
    assert [completion.weights_version for completion in completions] == [2, 2]


def test_without_the_plugin_that_is_said_once_and_nothing_is_dropped(kind, serve, cpu_ipc, warned):
    engine = serve(kind(make_weights(0), ranks=2, plugin=False))
    rollout = Rollout(engine.url)
    for seed in (1, 2):
        with rollout.step(make_weights(seed, count=2)):
            pass
    assert_holds(engine, make_weights(0) | make_weights(2, count=2))
    (warning,) = warned()
    assert engine.url in warning and "cannot be verified" in warning


def test_without_the_plugin_or_a_backup_no_weights_are_released(serve):
    engine = serve(SGLang(make_weights(0), plugin=False, backup=False))
    rollout = Rollout(engine.url)
    with pytest.raises(RolloutError, match="--enable-weights-cpu-backup"), rollout.step():
        pytest.fail("the block ran")
    assert engine.admitting


def test_without_the_plugin_a_broken_push_is_retried_with_no_refusal(kind, serve, cpu_ipc):
    def source():
        yield from list(make_weights(1).items())[:3]
        raise OSError

    engine = serve(kind(make_weights(0), ranks=2, plugin=False))
    rollout = Rollout(engine.url, bucket_size=4096)
    with pytest.raises(OSError):
        rollout.update_weights(source())
    with pytest.raises(RolloutError, match="lacks 2 tensors"):
        rollout.update_weights(list(make_weights(2).items())[2:])
    engine.in_session = True  # as a trainer leaves it that dies
    rollout = Rollout(engine.url)
    assert not rollout.states[0].serving and not rollout.states[0].weights_valid
    with rollout.step(make_weights(2)):
        pass
    assert engine.admitting


def test_n_completions_come_for_each_prompt_in_order(engine, serve):
    rollout = Rollout([engine.url, serve(Vllm({})).url])
    completions = rollout.generate([[10], [20], [30]], max_new_tokens=1, n=2)
    assert [each.token_ids for each in completions] == [[11], [11], [21], [21], [31], [31]]


@pytest.mark.parametrize(("reason", "count"), [("stop", 2), ("abort", 2), ("abort", 0)])
def test_a_completion_says_why_it_ended(engine, reason, count):
    engine.finish_reason = reason
    (completion,) = Rollout(engine.url).generate([[1]], max_new_tokens=count)
    assert (completion.finish_reason, len(completion.token_ids)) == (reason, count)


def test_numpy_numbers_are_taken_everywhere(engine):
    rollout = Rollout(engine.url, timeout=np.int64(30))
    completions = rollout.generate(
        [np.array([1, 2]), [np.int32(3)]],
        max_new_tokens=np.int64(2),
        n=np.int32(2),
        temperature=np.float32(0.5),
        stop_token_ids=[np.int64(7)],
        ignore_eos=np.True_,
    )
    assert len(completions) == 4
    assert engine.sampling == {"temperature": 0.5, "stop_token_ids": [7], "ignore_eos": True}


def test_calls_work_inside_a_running_event_loop(engine):
    async def main():
        rollout = Rollout(engine.url)
        with rollout.step(make_weights(1)):
            pass
        return version_of(rollout)

    assert asyncio.run(main()) == 1
