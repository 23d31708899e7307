"""Every kind of source arrives intact, in buckets that stay within their bound."""

import pytest
import torch

from tests.rlhf.doubles import assert_holds, make_weights
from tms_integrations import PausedMemoryError
from tms_integrations._engines.client.protocol import PROBE
from tms_integrations.rlhf import Rollout
from tms_integrations.rlhf._transports import buffers


@pytest.fixture(params=["ipc", "disk"])
def push(request, kind, serve, cpu_ipc, tmp_path):
    """Pushes to a new engine, and returns it."""

    def run(weights, **options):
        engine = serve(kind({}))
        rollout = Rollout(engine.url, transport=request.param, checkpoint_dir=tmp_path, **options)
        rollout.update_weights(weights)
        return engine

    return run


@pytest.fixture
def peak(monkeypatch):
    """A list whose maximum is the most bytes that buffers held at once, but for the trial."""
    made, totals, init = [], [], buffers.Buffer.__init__

    def record(buffer, *args):
        init(buffer, *args)
        made.append(buffer.bytes.untyped_storage())
        if buffer.nbytes > len(PROBE):
            totals.append(sum(storage.nbytes() for storage in made))

    monkeypatch.setattr(buffers.Buffer, "__init__", record)
    yield totals
    assert not any(storage.nbytes() for storage in made), "a buffer was not freed"


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
    model[1].weight = model[0].weight
    model.register_buffer("scale", torch.rand(3))
    return model


def test_awkward_tensors(push):
    base = torch.randn(40, 50)
    weights = {
        "odd bytes": torch.tensor([True, False, True]),
        "after/the odd ones é": torch.arange(5),
        "transposed": base.T,
        "strided": base[3::2, 1::3],
        "broadcast": base[0].expand(4, 50),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "empty": torch.empty(0, 7),
        "larger than a bucket": torch.randn(5000).bfloat16(),
        "fp8": torch.randn(33).to(torch.float8_e4m3fn),
        "not a leaf": torch.ones(3, requires_grad=True) * 2,
    }
    assert_holds(push(weights, bucket_size=4096), weights)


@pytest.mark.parametrize(
    "form",
    [
        lambda model: model,
        lambda model: model.state_dict(),
        lambda model: model.state_dict,
        lambda model: iter(model.state_dict(keep_vars=True).items()),
        lambda model: [list(pair) for pair in model.state_dict().items()],
        lambda model: torch.compile(model, backend="eager"),
        lambda model: torch.nn.DataParallel(model).cpu(),
    ],
)
def test_forms_of_a_model_with_tied_weights(push, form):
    model = tied_model()
    assert_holds(push(form(model)), model.state_dict())


def test_a_source_may_reuse_one_tensor(push):
    scratch = torch.empty(8)
    engine = push((f"w{i}", scratch.fill_(i)) for i in range(3))
    assert_holds(engine, {f"w{i}": torch.full((8,), float(i)) for i in range(3)})


def test_a_push_under_inference_mode(push):
    with torch.inference_mode():
        assert_holds(push(make_weights(1)), make_weights(1))


def test_dtype_casts_only_unquantized_floats(push):
    weights = {"w": torch.randn(9), "i": torch.arange(3), "q": torch.ones(4).to(torch.float8_e5m2)}
    assert_holds(push(weights, dtype=torch.bfloat16), weights | {"w": weights["w"].bfloat16()})


def test_a_paused_trainer_is_read_from_its_backup_and_stays_paused(push, saver, tag):
    with saver.region(tag, enable_cpu_backup=True, device="cpu"):
        model = tied_model()
        model.register_buffer("view", torch.rand(6, 8).T[1:])
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    saver.pause(tag)
    with saver.guard():
        engine = push(model)
    assert_holds(engine, expected)
    assert saver.stats()[tag].state == "paused"


def test_a_trainer_paused_without_a_backup_is_refused(push, saver, tag):
    with saver.region(tag, device="cpu"):
        weights = make_weights(1)
    saver.pause(tag)
    with pytest.raises(PausedMemoryError, match=f"'layer0.weight'.*'{tag}'.*without a backup"):
        push(weights)


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ("model.safetensors", TypeError, "not str"),
        (torch.ones(2), TypeError, "not Tensor"),
        (lambda: None, TypeError, "not NoneType"),
        ([torch.ones(2)], TypeError, "named_parameters"),
        ({"w": [1.0]}, TypeError, "'w' is a list"),
        ({"w": torch.ones(2, device="meta")}, ValueError, "'w' is on the meta device"),
        ({"w": torch.ones(2).to_sparse()}, ValueError, "'w' is sparse"),
        ([("w", torch.ones(2))] * 2, ValueError, "'w' twice"),
        ({}, ValueError, "no tensor"),
    ],
)
def test_bad_weights_are_named_and_leave_the_engine_serving(engine, weights, error, message):
    rollout = Rollout(engine.url)
    with pytest.raises(error, match=message):
        rollout.update_weights(weights)
    assert engine.admitting and rollout.states[0].serving


def test_one_buffer_carries_all_buckets(engine, peak):
    Rollout(engine.url, bucket_size="8 KiB").update_weights(make_weights(1))
    assert len(engine.buckets) == 3
    assert peak == [8192]


def test_a_small_model_gets_a_small_buffer(engine, peak):
    Rollout(engine.url).update_weights(make_weights(1))
    assert peak == [6 * 4096]


def test_a_large_tensor_takes_the_place_of_the_bucket(engine, peak):
    engine.shapes.clear()
    weights = make_weights(1) | {"big": torch.randn(10_240), "last": torch.randn(3)}
    Rollout(engine.url, bucket_size=8192).update_weights(weights)
    assert_holds(engine, weights)
    assert max(peak) == weights["big"].nbytes


def test_a_bucket_that_the_engine_still_reads_is_not_overwritten(engine, peak):
    engine.holds_last_tensor = True
    Rollout(engine.url, bucket_size=4096).update_weights(make_weights(1))
    assert_holds(engine, make_weights(1))
    assert peak == [4096, 8192]


def test_thousands_of_small_tensors(engine):
    engine.shapes.clear()
    weights = make_weights(0) | {f"bias{i}": torch.tensor([float(i)]) for i in range(3000)}
    Rollout(engine.url).update_weights(weights)
    assert_holds(engine, weights)


def test_each_rank_gets_handles_of_its_own(kind, serve, cpu_ipc):
    engine = serve(kind(make_weights(0), ranks=4))
    Rollout(engine.url).update_weights(make_weights(1))
    assert len(engine.buckets) == 4
    assert_holds(engine, make_weights(1))
