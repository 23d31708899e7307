"""What a worker finds out about its weights, with models that no engine has to load."""

import logging
from types import SimpleNamespace

import pytest
import torch

from tms_integrations._engines.plugin import markers, parameters, patching
from tms_integrations._engines.plugin.loading import LoadWatch
from tms_integrations._engines.plugin.weights import WeightState


def dropped(tensor):
    marked = markers.markables({"w": tensor})
    tensor.zero_()  # as a resume leaves it
    marked["w"].mark()
    return marked


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("shape", [(48, 64), (3072, 1024), (6, 2048, 128)], ids=str)
@pytest.mark.parametrize("gap", ["one row", "columns", "none"])
def test_a_gap_in_a_load_shows(dtype, shape, gap):
    tensor, new = torch.randn(shape).to(dtype), torch.randn(shape).to(dtype).flatten(end_dim=-2)
    marked, rows = dropped(tensor), tensor.flatten(end_dim=-2)
    assert rows.float().isfinite().all()
    if gap == "one row":
        rows[:17], rows[18:] = new[:17], new[18:]
    else:
        rows[:, 16 * (gap == "columns") :] = new[:, 16 * (gap == "columns") :]
    assert markers.still_marked(marked) == ([] if gap == "none" else ["w"])


@pytest.mark.parametrize("shape", [(64, 64), (1024, 1024)], ids=str)
def test_padding_that_no_loader_writes_is_zero_again_and_counts_as_defined(shape):
    tensor = torch.zeros(shape)
    tensor[:50, :40] = 1
    marked = dropped(tensor)
    assert markers.still_marked(marked) == ["w"]
    tensor[:50, :40] = 2
    assert markers.still_marked(marked) == [] and tensor.sum() == 2 * 50 * 40
    assert not tensor.view(torch.int32)[50:].any()


def test_negative_zeros_neither_pass_for_a_marker_nor_hide_one():
    tensor = torch.ones(64, dtype=torch.bfloat16)
    marked = dropped(tensor)
    tensor[:32] = torch.tensor([0, 0, 0, -0.0]).repeat(8)
    assert markers.still_marked(marked) == ["w"]
    tensor[32:] = tensor[:32]
    assert markers.still_marked(marked) == []


class Attention(torch.nn.Module):
    pass


class Fp8Method:
    pass


def tree(**children):
    return torch.nn.ModuleDict(children)


def test_only_the_unquantized_language_model_is_dropped_for_a_push():
    attention, quantized = Attention(), torch.nn.Linear(8, 8, bias=False)
    attention.k_scale = torch.nn.Parameter(torch.ones(4))
    attention.quant_method = quantized.quant_method = Fp8Method()
    layer = tree(attn=attention, mlp=quantized, norm=torch.nn.RMSNorm(8))
    decoder = tree(embed=torch.nn.Embedding(4, 8), layers=torch.nn.ModuleList([layer]))
    model = tree(
        visual=tree(blocks=torch.nn.ModuleList([torch.nn.Linear(8, 8)])),
        language_model=tree(model=decoder, lm_head=torch.nn.Linear(8, 4, bias=False)),
    )
    assert set(parameters.replaceable(model, Attention)) == {
        "language_model.model.embed.weight",
        "language_model.model.layers.0.norm.weight",
        "language_model.lm_head.weight",
    }


class Model(torch.nn.Module):
    config = SimpleNamespace(tie_word_embeddings=True)

    def __init__(self):
        super().__init__()
        self.a, self.b = (torch.nn.Parameter(torch.randn(8), requires_grad=False) for _ in "ab")
        self.a.weight_loader = self.b.weight_loader = None

    def load_weights(self, pairs):
        for name, tensor in list(pairs):
            if name == "lm_head.weight":
                continue
            if name not in ("a", "b"):
                raise ValueError(f"no {name}")
            getattr(self, name).copy_(tensor.float())


def test_an_unknown_name_hides_no_other_error():
    model = Model()
    watch = LoadWatch(model, lambda: None)
    model.load_weights(iter([("x", torch.ones(8)), ("a", torch.ones(8)), ("y", torch.ones(8))]))
    assert (watch.names(used=True), watch.names(used=False)) == ({"a"}, {"x", "y"})
    for pairs in (
        [("b", torch.ones(3)), ("x", torch.ones(8))],
        [("x", torch.ones(8)), ("b", torch.ones(3))],
    ):
        with pytest.raises(RuntimeError, match="size"):
            model.load_weights(pairs)
    watch.stop()
    with pytest.raises(ValueError, match="no x"):
        model.load_weights([("x", torch.ones(8))])


@pytest.fixture
def state():
    model = Model()
    models = SimpleNamespace(
        target=lambda: model,
        replaceable=lambda: dict(model.named_parameters()),
        allow_partial_update=lambda: None,
        partly_loaded=lambda: None,
    )
    return WeightState(models, logging.getLogger())


def push(state, names, process=lambda model: None):
    state.begin_push()
    state.update_started()
    state.models.target().load_weights([(name, torch.randn(8)) for name in names])
    state.before_finish()
    process(state.models.target())
    state.update_finished()
    return state.report()


def test_processing_after_a_load_cannot_hide_a_missing_parameter(state):
    with state.pausing(state.models.replaceable()):
        pass
    state.resumed()
    assert push(state, "a", lambda model: model.b.add_(1))["undefined"] == ["b"]
    assert push(state, "ab")["undefined"] == []


def test_a_tied_head_is_no_unused_name(state):
    assert push(state, ["a", "lm_head.weight", "x"])["push"]["unused"] == ["x"]


def test_after_a_failed_update_by_another_route_a_push_has_to_be_whole(state):
    state.update_started()
    state.load_failed()
    state.update_finished()
    assert state.report()["half_updated"]
    assert push(state, "a")["undefined"] == ["b"]


def test_a_table_with_a_missing_target_patches_nothing():
    hooks, before = SimpleNamespace(hook=print), Model.load_weights
    table = {f"{__name__}:Model.load_weights": "hook", f"{__name__}:Model.renamed": "hook"}
    assert patching.missing_targets(table) == [f"{__name__}:Model.renamed"]
    with pytest.raises(AttributeError, match="renamed"):
        patching.apply(table, hooks)
    assert Model.load_weights is before
