"""A step that also resumes and pauses a trainer."""

import pytest
import torch

from tests.rlhf.doubles import assert_holds
from tests.support import is_mapped
from tms_integrations import BackupError, offload
from tms_integrations.rlhf import Rollout, RolloutError


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 8))
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def step(self):
        loss = self.model(torch.ones(4, 64)).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def resident(self):
        """Whether the model is, and whether the optimizer's state is."""
        weight = self.model[0].weight
        return is_mapped(weight), is_mapped(self.optimizer.state[weight]["exp_avg"])


@pytest.fixture
def loop(kind, serve, cpu_ipc, tag, saver):
    trainer = Trainer()
    engine = serve(kind(trainer.model.state_dict()))
    handle = offload(trainer.model, trainer.optimizer, tag=tag)
    handle.pause()
    rollout = Rollout(engine.url)
    yield engine, rollout, trainer, lambda: rollout.step(trainer.model, trainer=handle)
    handle.resume()


def test_they_take_turns_and_the_losses_are_those_of_a_run_that_never_paused(loop):
    (engine, _, trainer, step), plain, seen = loop, Trainer(), []
    handle = engine.handle

    def noting(route, *arguments):
        reply = handle(route, *arguments)
        if "kv_cache" not in engine.released:
            seen.append(is_mapped(trainer.model[0].weight))
        return reply

    engine.handle = noting
    for _ in range(3):
        with step():
            assert engine.released >= {"weights", "kv_cache"}
            assert trainer.step() == plain.step()
        assert trainer.resident() == (False, False) and engine.admitting
        assert_holds(engine, plain.model.state_dict())
    assert seen and not any(seen)


def test_the_optimizers_state_leaves_during_the_push(loop):
    engine, _, trainer, step = loop
    seen = []
    engine.before[engine.load_route] = lambda: seen.append(trainer.resident())
    with step():
        trainer.step()
    assert seen == [(True, False)]  # asking for the state's address waits until it has left


def test_a_later_step_goes_on_after_the_block_has_raised(loop):
    engine, rollout, trainer, step = loop
    with pytest.raises(ZeroDivisionError), step():
        trainer.step() / 0
    assert trainer.resident() == (True, True) and not engine.admitting
    assert list(rollout.last_step)[-1] == "train"
    with step():
        trainer.step()
        expected = {name: value.clone() for name, value in trainer.model.state_dict().items()}
    assert_holds(engine, expected)
    assert engine.admitting and trainer.resident() == (False, False)


def test_a_failed_push_leaves_the_trainer_paused_and_the_next_step_works(loop):
    engine, _, trainer, step = loop
    engine.fail(engine.load_route)
    with pytest.raises(RolloutError, match="gremlin"), step():
        trainer.step()
    assert trainer.resident() == (False, False) and not engine.admitting
    with step():
        trainer.step()
    assert engine.admitting


def test_the_engines_do_not_wake_beside_a_trainer_that_cannot_be_paused(loop, tmp_path):
    engine, _, trainer, step = loop
    (tmp_path / "file").touch()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(BackupError), step():
        trainer.step()
        patch.setenv("TMS_DISK_BACKUP_DIR", str(tmp_path / "file"))
    assert "kv_cache" in engine.released and trainer.resident() == (True, True)
    with step():
        trainer.step()
    assert engine.admitting


def test_last_step_has_each_phase(loop):
    _, rollout, trainer, step = loop
    assert rollout.last_step is None
    with step():
        trainer.step()
    times, weights = rollout.last_step, sum(one.nbytes for one in trainer.model.parameters())
    names = "release engines, resume trainer, train, pause optimizer, push, pause trainer"
    assert list(times) == [*names.split(", "), "resume engines"]
    assert times["push"].bytes == weights <= times["resume trainer"].bytes
    assert times["pause trainer"].bytes >= 3 * weights
    assert all(phase.seconds > 0 and name in str(times) for name, phase in times.items())


def test_something_else_as_the_trainer_is_refused_before_the_release(loop):
    engine, rollout, trainer, _ = loop
    with pytest.raises(TypeError, match="offload"), rollout.step(trainer=trainer.model):
        pass
    assert engine.admitting
