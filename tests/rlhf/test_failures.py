"""No failure lets an engine serve wrong weights, and each can be retried.

The `serve` fixture fails any test during which a double admitted requests when it should not.
"""

import pickle
import threading

import pytest
import torch

from tests.rlhf.doubles import assert_holds, make_weights
from tms_integrations import MemorySaverError
from tms_integrations.rlhf import Rollout, RolloutError


def breaking_after(count, error):
    yield from list(make_weights(1).items())[:count]
    raise error


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_trainer_that_raises_keeps_its_error_and_can_run_the_step_again(engine, error):
    rollout = Rollout(engine.url)
    with pytest.raises(error) as caught, rollout.step(make_weights(1)):
        raise error
    (note,) = caught.value.__notes__
    assert "undefined" in note and "update_weights()" in note
    assert "weights" in engine.released
    with pytest.raises(RolloutError):
        rollout.resume_memory_occupation()
    with rollout.step(make_weights(2)):
        pass
    assert engine.admitting
    assert_holds(engine, make_weights(2))


def test_kept_weights_can_be_served_after_the_trainer_raises(engine):
    rollout = Rollout(engine.url)
    with pytest.raises(OSError), rollout.step(make_weights(1), keep_weights=True):
        raise OSError
    rollout.resume_memory_occupation()
    assert engine.admitting
    assert_holds(engine, make_weights(0))


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_source_that_breaks_half_way_leaves_the_engine_held(engine, error):
    rollout = Rollout(engine.url, bucket_size=4096)
    with pytest.raises(error) as caught:
        rollout.update_weights(breaking_after(3, error))
    assert "half-updated" in caught.value.__notes__[0]
    assert not engine.admitting and not engine.in_session
    for call in (
        rollout.resume_memory_occupation,
        lambda: rollout.generate([[1]], max_new_tokens=1),
    ):
        with pytest.raises(RolloutError, match="half-updated"):
            call()
    rollout.update_weights(make_weights(2))
    assert engine.admitting
    assert_holds(engine, make_weights(2))


def test_a_source_that_breaks_before_anything_is_sent_changes_nothing(engine):
    rollout = Rollout(engine.url)
    with pytest.raises(OSError) as caught:
        rollout.update_weights(breaking_after(3, OSError))
    assert caught.value.__notes__[0].endswith("is serving")
    assert engine.drain_route not in engine.calls


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("whole_step", [True, False], ids=["step", "push"])
def test_every_call_may_fail_once(kind, serve, cpu_ipc, when, whole_step):
    def run(rollout):
        if not whole_step:
            return rollout.update_weights(make_weights(1))
        with rollout.step(make_weights(1)):
            pass

    def start():
        engine = serve(kind(make_weights(0)))
        rollout = Rollout(engine.url, bucket_size=8192)
        engine.calls.clear()
        return engine, rollout

    clean, rollout = start()
    run(rollout)
    assert clean.calls.count(clean.load_route) == 3
    for position, route in enumerate(clean.calls):
        engine, rollout = start()
        engine.fail(route, clean.calls[: position + 1].count(route), when=when)
        with pytest.raises(RolloutError, match=f"{route} met a gremlin") as caught:
            run(rollout)
        assert caught.value.states[0].serving == engine.admitting, route
        if engine.admitting:
            old = torch.equal(engine.weights["layer0.weight"], make_weights(0)["layer0.weight"])
            assert_holds(engine, make_weights(0 if old else 1))
        run(rollout)
        assert engine.admitting and rollout.states[0].serving, route
        assert_holds(engine, make_weights(1))


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_failed_release_can_be_taken_back(engine, when):
    rollout = Rollout(engine.url)
    engine.fail(engine.release_route, when=when)
    with pytest.raises(RolloutError, match=r"call resume_memory_occupation\(\)"):
        rollout.release_memory_occupation()
    rollout.resume_memory_occupation()
    assert engine.admitting


def test_the_engines_own_reason_is_reported(engine):
    rollout = Rollout(engine.url)
    with pytest.raises(RolloutError, match=r"size mismatch for layer3\.weight") as caught:
        rollout.update_weights(make_weights(1) | {"layer3.weight": torch.zeros(2)})
    assert isinstance(caught.value, MemorySaverError)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.states, list(copy.failures)) == (str(caught.value), rollout.states, [0])
    rollout.update_weights(make_weights(1))
    assert_holds(engine, make_weights(1))


def test_a_changed_shape_never_reaches_the_engine(engine):
    rollout = Rollout(engine.url)
    rollout.update_weights(make_weights(1))
    with pytest.raises(ValueError, match=r"'layer3.weight' has the shape \(2,\).*\(16, 64\)"):
        rollout.update_weights(make_weights(2) | {"layer3.weight": torch.zeros(2)})
    assert engine.admitting


def test_dropped_weights_must_be_replaced_whole(engine):
    rollout = Rollout(engine.url)
    rollout.update_weights(make_weights(1))
    rollout.update_weights(make_weights(2, count=2))
    assert_holds(engine, make_weights(1) | make_weights(2, count=2))
    with (
        pytest.raises(
            RolloutError, match=r"leaves 2 parameters undefined.*layer4\.weight, layer5\.weight"
        ),
        rollout.step(make_weights(3, count=4)),
    ):
        pass
    assert not engine.admitting


def test_the_rest_of_a_broken_iterator_is_no_retry(engine):
    rollout = Rollout(engine.url, bucket_size=4096)
    with pytest.raises(OSError):
        rollout.update_weights(breaking_after(3, OSError))
    with pytest.raises(RolloutError, match="lacks"):
        rollout.update_weights(list(make_weights(1).items())[3:])
    assert not engine.admitting


def test_a_used_up_iterator_is_refused(engine):
    rollout, pairs = Rollout(engine.url), iter(make_weights(1).items())
    rollout.update_weights(pairs)
    with pytest.raises(ValueError, match="only once"), rollout.step(pairs):
        pass
    assert not engine.admitting


def test_a_session_that_a_dead_trainer_left_open_is_closed(engine):
    rollout = Rollout(engine.url)
    engine.admitting, engine.in_session = False, True
    rollout.update_weights(make_weights(1))
    assert engine.admitting


def test_a_bucket_outlives_a_time_out_and_is_freed_by_the_retry(engine):
    rollout, late, views = Rollout(engine.url, timeout=0.5), threading.Event(), []
    load = engine.load

    def slow_load(pairs):
        views.append(pairs[0][1])
        late.wait(30)

    engine.load = slow_load
    with pytest.raises(RolloutError, match=r"no answer within the timeout of 0\.5 s"):
        rollout.update_weights(make_weights(1))
    (stranded,) = rollout._fleet.pusher.routes.transports["ipc"]._stranded
    assert torch.equal(views.pop(), make_weights(1)["layer0.weight"])
    late.set()
    engine.load = load
    rollout.update_weights(make_weights(2))
    assert stranded.bytes.untyped_storage().nbytes() == 0
