"""Simulated engines in one process, on a clock that the test moves."""

import types

import pytest

from tests.idle.simulated import GIB, Engine, use_simulated_gpus
from tms_integrations._base.errors import MemorySaverError
from tms_integrations._engines.plugin import metrics
from tms_integrations._engines.plugin.idle import Depth, Step, idler, requests
from tms_integrations._neighbours import Notice, folder, turns

CACHE, WEIGHTS, CONTEXT = Step.RELEASE_CACHE, Step.RELEASE_WEIGHTS, Step.RELEASE_CONTEXT


class Machine:
    def __init__(self, path, patch):
        self.stranger = use_simulated_gpus(path, patch.setattr)
        self.engines, self.now = [], 1000.0
        self._path, self._patch = path, patch
        # While one engine waits in a call, the others go on.
        clock = types.SimpleNamespace(monotonic=lambda: self.now, sleep=lambda _: self.run(0.1, 1))
        for module in (idler, requests, turns):
            patch.setattr(module, "time", clock)
        patch.delenv("PROMETHEUS_MULTIPROC_DIR", raising=False)

    def create(self, name, sleep="forever", release_context="off", **options):
        self._patch.setenv("TMS_IDLE_SLEEP", sleep)
        self._patch.setenv("TMS_IDLE_RELEASE_CONTEXT", release_context)
        return Engine(self._path, name, **options)

    def add(self, name, **options):
        engine = self.create(name, **options)
        engine.start()
        self.engines.append(engine)
        self.run(0.1, 1)
        return engine

    def add_asleep(self, name, **options):
        engine = self.add(name, sleep="1h", **options)
        self.run(3600, 1)
        assert engine.idler.depth == Depth.NO_WEIGHTS
        engine.steps.clear()
        return engine

    def run(self, seconds=1.0, rounds=10):
        for _ in range(rounds):
            self.now += seconds / rounds
            for engine in self.engines:
                engine.poll()

    def kill(self, engine):
        self.engines.remove(engine)
        engine.close()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path, monkeypatch)
    yield machine
    for engine in machine.engines:
        engine.close()
    machine.stranger.close()


def test_an_engine_sleeps_after_its_last_request_and_wakes_for_the_next(machine):
    engine = machine.add("one", sleep="30s", release_context="10min")
    engine.submit("a long stream")
    machine.run(100)
    engine.running.clear()
    machine.run(29)
    assert engine.steps == []
    machine.run(5)
    assert engine.steps == [WEIGHTS] and not engine.idler.serves
    machine.run(600)
    for request in ("first", "aborted", "second"):
        engine.submit(request)
    assert engine.idler.drop(lambda request: request == "aborted") == ["aborted"]
    machine.run()
    assert engine.steps == [WEIGHTS, CONTEXT, Step.RESTORE_CONTEXT, Step.WAKE]
    assert engine.running == ["first", "second"]
    report = engine.idler.report()
    assert (report["wakes"], report["sleeps"], report["evictions"]) == (1, 2, 0)
    assert report["wait_seconds"] == pytest.approx(2 * 0.3)


def test_the_metrics_show_each_state_before_the_neighbours_learn_of_it(machine, monkeypatch):
    engine = machine.add("one", sleep="30s", release_context="10min")
    reports, states, write = [engine.idler.report()], {}, folder.Listing.write

    def compare_and_write(listing, notice):
        states.setdefault(notice.state, reports[-1]["state"])
        write(listing, notice)

    monkeypatch.setattr(metrics, "shared_between_processes", lambda: True)
    monkeypatch.setattr(metrics, "publish_idle", reports.append)
    monkeypatch.setattr(folder.Listing, "write", compare_and_write)
    machine.run(1000)
    engine.submit("request")
    machine.run()
    expected = ("idle", "asleep", "context released", "waiting for room", "busy")
    assert states == {state: state for state in expected}


def test_a_probe_delays_a_sleep_but_does_not_restart_the_timer(machine):
    engine = machine.add("one", sleep="30s")
    engine.running.append("a probe, which the idler is not shown")
    machine.run(31)
    engine.running.clear()
    machine.run(0.1, 1)
    assert engine.steps == [WEIGHTS]


@pytest.mark.parametrize(
    ("wanted", "older_gives", "newer_gives"),
    [
        (20, [], []),
        (40, [CACHE], []),
        (55, [CACHE], [CACHE]),
        (75, [WEIGHTS], [CACHE]),
        (90, [WEIGHTS], [WEIGHTS]),
    ],
)
def test_the_longest_idle_gives_first_and_caches_go_before_weights(
    machine, wanted, older_gives, newer_gives
):
    sleeper = machine.add_asleep("sleeper", cache=wanted - 10, weights=10)
    newer, older = (machine.add(name, cache=20, weights=15) for name in ("newer", "older"))
    newer.submit("request")
    newer.running.clear()
    machine.run()
    sleeper.submit("request")
    machine.run()
    assert (older.steps, newer.steps, sleeper.running) == (older_gives, newer_gives, ["request"])
    assert older.idler.report()["evictions"] == len(older_gives)


def test_nobody_gives_way_whose_memory_would_not_help(machine):
    sleeper = machine.add_asleep("sleeper")
    elsewhere, small = machine.add("elsewhere", gpus="b"), machine.add("small", cache=2, weights=2)
    large = machine.add("large")
    sleeper.submit("request")
    machine.run()
    assert (elsewhere.steps, small.steps, large.steps) == ([], [], [CACHE])


def test_an_awake_neighbour_keeps_the_room_that_its_requests_may_need(machine):
    sleeper = machine.add_asleep("sleeper", cache=20)
    neighbour = machine.add("neighbour", cache=30, headroom=10)
    sleeper.submit("request")
    machine.run()
    assert (neighbour.steps, sleeper.running) == ([CACHE], ["request"])


def test_a_context_is_the_last_thing_to_be_asked_for(machine):
    sleeper = machine.add_asleep("sleeper", cache=75)
    neighbour = machine.add("neighbour", release_context="forever", context=10)
    sleeper.submit("request")
    machine.run()
    assert (neighbour.steps, sleeper.running) == ([WEIGHTS, CONTEXT], ["request"])


def test_a_busy_neighbour_finishes_its_requests_and_queues_behind_the_others(machine):
    second, first = machine.add_asleep("second"), machine.add_asleep("first")
    busy = machine.add("busy")
    busy.submit("old")
    for engine in (first, second):
        engine.submit("request")
        machine.run()
    busy.submit("new")
    busy.submit("a part of a weight update", control=True)
    machine.run()
    assert (busy.running, busy.steps) == (["old", "a part of a weight update"], [])
    for done, served in ((busy, first), (first, second), (second, busy)):
        done.running.clear()
        machine.run()
        assert [engine for engine in machine.engines if engine.running] == [served]


def test_a_busy_neighbour_stays_asked_until_another_has_really_made_the_room(machine):
    asker = machine.add_asleep("asker", cache=30)
    pair = [machine.add(name, cache=30, weights=5) for name in ("one", "other")]
    for engine in (*pair, asker):
        engine.submit("old")
    machine.run()
    asked, spared = sorted(pair, key=lambda engine: engine.idler.serves)
    asked.submit("new")
    machine.engines.remove(spared)
    spared.running.clear()
    spared.poll()  # It is idle now, and is slow to notice that it is asked too.
    machine.run()
    assert asked.running == ["old"]
    machine.engines.append(spared)
    machine.run()
    assert (asked.running, spared.steps, asker.running) == (["old", "new"], [CACHE], ["old"])


def test_a_neighbour_serves_again_when_the_one_that_asked_is_killed(machine):
    asker, busy = machine.add_asleep("asker"), machine.add("busy")
    busy.submit("old")
    asker.submit("request")
    machine.run()
    busy.submit("new")
    machine.kill(asker)
    machine.run(0.2)
    assert (busy.running, busy.steps) == (["old", "new"], [])


def test_a_request_is_refused_with_the_cause_and_the_next_one_is_served(machine):
    sleeper, busy = machine.add_asleep("sleeper"), machine.add("busy")
    busy.submit("endless")
    sleeper.submit("early")
    machine.run(30)
    sleeper.submit("late")
    machine.run(31)
    assert list(sleeper.refused) == ["early"]
    assert "60 s (TMS_RESUME_TIMEOUT): 'busy' (pid" in sleeper.refused["early"]
    busy.running.clear()
    machine.run()
    assert sleeper.running == ["late"] and sleeper.idler.report()["refused_requests"] == 1


def test_one_that_cannot_be_helped_evicts_nobody_and_lets_others_pass(machine):
    large, small = machine.add_asleep("large"), machine.add_asleep("small", cache=5, weights=5)
    awake = machine.add("awake", cache=5, weights=5)
    machine.stranger.set({"a": 60 * GIB})
    for engine in (large, small):
        engine.submit("request")
        machine.run()
    assert (small.running, awake.steps) == (["request"], [])
    machine.run(60)
    assert "needs 60.00 GiB on GPU 0, and at most 37.00 GiB" in large.refused["request"]


def test_nobody_takes_or_frees_memory_while_a_neighbour_starts(machine):
    sleeper = machine.add_asleep("sleeper", cache=5, weights=5)
    drowsy = machine.add("drowsy", sleep="10s", cache=5, weights=5)

    def profile():
        sleeper.submit("request")
        machine.run(61)
        assert (sleeper.steps, drowsy.steps) == ([], [])

    starter = machine.create("starter")
    starter.start(profile)
    machine.engines.append(starter)
    machine.run()
    assert "'starter' (pid" in sleeper.refused["request"] and drowsy.steps == [WEIGHTS]


def test_a_start_that_wants_everything_goes_on_with_what_it_can_get(machine):
    neighbour = machine.add("neighbour", release_context="forever")
    starter = machine.create("starter")
    starter.idler.start([("GPU-a", 1.0)])
    starter.close()
    assert neighbour.steps == [WEIGHTS]


@pytest.mark.parametrize(("share", "steps", "spared"), [(0.3, [], 60), (0.5, [CACHE], 20)])
def test_a_start_learns_what_it_has_spared(machine, share, steps, spared):
    neighbour = machine.add("neighbour", release_context="forever", headroom=5)
    starter = machine.create("starter")
    starter.idler.start([("GPU-a", share)])
    assert (neighbour.steps, starter.idler.spared_bytes("GPU-a")) == (steps, spared * GIB)
    starter.close()


def test_a_sleep_that_was_asked_for_is_left_alone_and_its_resume_makes_room(machine):
    engine = machine.add_asleep("one", release_context="2h")
    engine.asleep_by_request = True
    neighbour = machine.add("neighbour")
    engine.submit("the engine's own business")
    engine.running.clear()
    machine.run(10_000)
    assert engine.steps == []
    machine.engines.remove(engine)
    with engine.idler.room_for_resume(cache=False, weights=True):
        assert neighbour.steps == []
    with engine.idler.room_for_resume(cache=True, weights=True):
        assert neighbour.steps == [CACHE]
    engine.close()


def test_an_engine_that_cannot_back_up_its_weights_says_so_once_and_gives_its_cache(
    machine, warned
):
    engine = machine.add("one", sleep="1s")
    engine.failures[WEIGHTS] = ("BackupError", "the host is full")
    machine.run(100, 100)
    assert engine.steps == [WEIGHTS, CACHE, WEIGHTS]
    assert [text.endswith("the host is full") for text in warned()] == [True]


def test_shared_weights_are_left_alone_and_go_to_a_neighbour_once_the_trainer_has_gone(machine):
    other = machine.add_asleep("other", cache=60, weights=25)
    engine = machine.add("one", sleep="1s")
    engine.shared, engine.failures[WEIGHTS] = True, ("MemorySaverError", "a trainer shares them")
    machine.run(200, 200)
    assert engine.steps == [WEIGHTS, CACHE]
    engine.submit("a stream")
    machine.run(5)
    engine.running.clear()
    other.submit("request")
    machine.run(5)
    assert other.running == []
    engine.shared = False
    engine.failures.clear()
    machine.run(1)
    assert other.running == ["request"]


def test_several_ranks_keep_their_contexts(machine, warned):
    engine = machine.add("one", sleep="1s", release_context="2s", gpus="ab")
    machine.run(100)
    assert engine.steps == [WEIGHTS] and ["NCCL" in text for text in warned()] == [True]


@pytest.mark.parametrize(("kind", "waits"), [("OutOfMemoryError", True), ("BackupError", False)])
def test_a_wake_that_fails_is_repeated_only_for_lack_of_memory(machine, kind, waits):
    engine, other = machine.add_asleep("one"), machine.add_asleep("other", cache=5, weights=5)
    engine.failures[Step.WAKE] = (kind, "the cause")
    engine.submit("request")
    other.submit("request")
    machine.run()
    assert (bool(engine.refused), other.running) == (not waits, ["request"])
    other.running.clear()
    machine.run(61)
    assert "the cause" in engine.refused["request"]
    engine.failures.clear()
    engine.submit("next")
    machine.run()
    assert engine.running == ["next"]


def test_a_lost_context_ends_the_engine(machine):
    engine = machine.add("one", sleep="1s", release_context="1s")
    machine.run(5)
    engine.failures[Step.RESTORE_CONTEXT] = ("MemorySaverError", "the cause")
    engine.submit("request")
    with pytest.raises(MemorySaverError, match=r"started again.*the cause"):
        machine.run()


def test_of_two_that_take_their_turns_at_the_same_moment_one_steps_back(machine, monkeypatch):
    engine = machine.add_asleep("one")
    rival, write = folder.Listing(), folder.Listing.write

    def write_after_rival(listing, notice):
        if notice.change:
            write(rival, Notice("engine", "rival", "waking", ["a"], id="rival", change="wake"))
        write(listing, notice)

    monkeypatch.setattr(folder.Listing, "write", write_after_rival)
    engine.submit("request")
    machine.run()
    rival.remove()
    assert engine.steps == []
