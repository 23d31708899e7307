"""Using a paused trainer raises. Using state that is on its way waits."""

import contextlib
import copy
import gc
import io
import threading

import pytest
import torch

from tests.offload import training
from tests.offload.training import Model, with_known_state
from tests.support import holds, is_mapped
from tms_integrations import BackupError, OutOfMemoryError, PausedMemoryError, offload
from tms_integrations._native import transfers
from tms_integrations._offload import state_of
from tms_integrations._torch.tensors import storages_in

USES = {
    "forward": lambda model, _: training.backward(model, 0),
    "forward of a layer": lambda model, _: model.layers[0].forward(torch.ones(training.WIDTH)),
    "step": lambda _, optimizer: optimizer.step(),
    "the model's state_dict": lambda model, _: model.state_dict(),
    "the optimizer's state_dict": lambda _, optimizer: optimizer.state_dict(),
    "deepcopy": lambda model, _: copy.deepcopy(model),
    "save": lambda model, _: torch.save(model.head.weight, io.BytesIO()),
    "to": lambda model, _: model.double(),
    "data": lambda model, _: model.head.weight.data,
    "clip": lambda model, _: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0),
    "fill with zeros": lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
    "a state tensor": lambda _, optimizer: training.state_tensors(optimizer)[0].tolist(),
}


@pytest.fixture
def paused(tag, computing):
    model = Model().to(computing)
    optimizer = torch.optim.AdamW(model.parameters())
    training.never_clear(model, optimizer, 0)
    trainer = offload(model, optimizer, tag=tag)
    trainer.pause()
    return model, optimizer, trainer


@pytest.mark.parametrize("use", USES)
def test_a_use_while_paused_raises_and_training_goes_on(paused, use):
    model, optimizer, trainer = paused
    with pytest.raises(PausedMemoryError, match=r"test_guard\.py.*resume\(\)"):
        USES[use](model, optimizer)
    trainer.resume()
    assert training.clear_after(model, optimizer, 1) > 0


def test_what_reads_no_contents_works_while_paused(paused):
    model, optimizer, trainer = paused
    assert sum(one.numel() for one in model.parameters() if one.requires_grad) == 3840
    assert "paused" in repr(model.head.weight) and "paused" in repr(trainer)
    model.eval()
    optimizer.zero_grad()
    assert model.head.weight.grad is None


def test_the_saver_can_resume_a_trainer_too(saver, tag, paused):
    model, optimizer, _ = paused
    saver.resume(tag)
    saver.resume(f"{tag}.optimizer")
    twin = copy.deepcopy(model)
    assert training.backward(twin, 1) == training.clear_after(model, optimizer, 1)
    assert {type(one) for one in model.parameters()} == {torch.nn.Parameter}


@contextlib.contextmanager
def held_up(name, error=None):
    """Stops the core's call in background threads until the event is set, or for 30 seconds."""
    real, go = getattr(transfers, name), threading.Event()

    def call(*args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            go.wait(30)
            if error:
                raise error
        return real(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfers, name, call)
        try:
            yield go
        finally:
            go.set()


@pytest.fixture
def known(tag, device):
    parameter, optimizer, state, data = with_known_state(device)
    return offload(optimizer, tag=tag), parameter, optimizer, state, data


FIRST_USES = {
    "step": lambda optimizer, _: optimizer.step(),
    "state_dict": lambda optimizer, _: optimizer.state_dict(),
    "a view": lambda _, state: state[0],
    "its address": lambda _, state: state.data_ptr(),
    "in a list": lambda _, state: torch.cat([state, state]),
}


@pytest.mark.parametrize("use", FIRST_USES)
def test_the_state_arrives_after_resume_returns_and_its_first_use_waits(saver, tag, known, use):
    trainer, parameter, optimizer, state, data = known
    trainer.pause()
    with held_up("resume") as go:
        trainer.resume()
        assert is_mapped(parameter) and saver.stats()[f"{tag}.optimizer"].state == "paused"
        threading.Timer(0.05, go.set).start()
        FIRST_USES[use](optimizer, state)
        assert saver.stats()[f"{tag}.optimizer"].state == "active"
    assert type(state) is torch.Tensor and holds(state, data)


def test_the_state_travels_in_the_background_at_every_step(saver, tag, known, request):
    trainer, _, _, state, data = known
    request.addfinalizer(gc.enable)
    gc.disable()  # What an earlier transfer left behind must not count as a user of the state.
    for _ in range(3):
        with held_up("pause"):
            state_of(trainer).start_optimizer_pause()
            assert saver.stats()[f"{tag}.optimizer"].state == "active"
        trainer.pause()
        with held_up("resume"):
            trainer.resume()
            assert saver.stats()[f"{tag}.optimizer"].state == "paused"
        assert holds(state, data)


UNSEEN_USES = {
    "asarray": lambda state: torch.asarray(state, copy=True),
    "as_subclass": lambda state: state.as_subclass(torch.Tensor).clone(),
    "set_": lambda state: torch.empty(0, device=state.device).set_(state).clone(),
    "to_dlpack": torch.utils.dlpack.to_dlpack,
}


@pytest.mark.parametrize("use", UNSEEN_USES)
def test_a_use_that_python_cannot_see_raises_until_the_state_has_arrived(known, use):
    trainer, _, _, state, data = known
    address = state.data_ptr()
    trainer.pause()
    threads = set(threading.enumerate())
    with held_up("resume"):
        trainer.resume()
        (transfer,) = set(threading.enumerate()) - threads
        with pytest.raises(RuntimeError, match="is being copied"):
            UNSEEN_USES[use](state)
        assert not list(storages_in(state))  # so a search of all tensors does not trip over it
    transfer.join()
    UNSEEN_USES[use](state)
    assert state.data_ptr() == address and holds(state, data)


@pytest.mark.parametrize("way", ["view", "dlpack", "capturable", "replaced"])
def test_state_that_could_be_read_unasked_arrives_before_resume_returns(saver, tag, known, way):
    trainer, parameter, optimizer, state, data = known
    other = {"view": state.detach, "dlpack": state.__dlpack__}.get(way, lambda: state)()
    optimizer.param_groups[0]["capturable"] = way == "capturable"
    if way == "replaced":
        optimizer.state[parameter]["momentum_buffer"] = state.clone()
    trainer.pause()
    with held_up("resume"):
        trainer.resume()
        assert saver.stats()[f"{tag}.optimizer"].state == "active" and other is not None
    assert holds(state, data)


def test_an_arrival_that_fails_is_tried_again_at_the_first_use(known):
    trainer, _, _, state, data = known
    trainer.pause()
    with held_up("resume", OutOfMemoryError("the GPU filled up")) as go:
        trainer.resume()
        go.set()
        assert holds(state, data)


def test_a_pause_may_follow_a_resume_at_once(known):
    trainer, _, _, state, data = known
    for _ in range(3):
        trainer.pause()
        assert not is_mapped(state)
        trainer.resume()
    assert holds(state, data)


def test_the_state_leaves_while_the_model_is_read(known):
    trainer, parameter, _, state, data = known
    with held_up("pause") as go:
        state_of(trainer).start_optimizer_pause()
        assert parameter.cpu().shape == data.shape
        threading.Timer(0.05, go.set).start()
        with pytest.raises(PausedMemoryError):
            state.copy_(data)
    trainer.pause()
    assert not is_mapped(parameter) and not is_mapped(state)
    trainer.resume()
    assert holds(state, data)


@pytest.mark.parametrize("then", ["use", "pause", "resume"])
def test_a_departure_that_fails_loses_nothing(known, then):
    trainer, _, _, state, data = known
    with held_up("pause", BackupError("the host filled up")) as go:
        state_of(trainer).start_optimizer_pause()
        go.set()
        if then == "pause":
            trainer.pause()
            assert not is_mapped(state)
        if then != "use":
            trainer.resume()
        assert holds(state, data)
