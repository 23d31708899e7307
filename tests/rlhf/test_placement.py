"""Finding a checkpoint's tensors in an engine's model, and comparing them by digests.

test_ranks.py does this on each engine's own Llama, sharded over two ranks.
"""

import itertools
import json

import pytest
import torch

from tests.engines import launch
from tests.rlhf import placements
from tms_integrations._engines.digests import digests

WEIGHTS = {"first": torch.arange(12.0).view(3, 4), "second": torch.arange(12.0, 24).view(3, 4)}
CONVERTED = "the engine converts it while loading"


class Model(torch.nn.Module):
    """It loads "first" plainly, and "second" with `load`. It refuses any other name."""

    def __init__(self, load):
        super().__init__()
        self.fused = torch.nn.Parameter(torch.zeros(6, 4), requires_grad=False)
        self.other = torch.nn.Parameter(torch.zeros(4, 3), requires_grad=False)
        self.load = load
        self.load_weights(WEIGHTS.items())

    def load_weights(self, pairs):
        for name, tensor in pairs:
            {"first": self.fused[:3].copy_, "second": lambda one: self.load(self, one)}[name](
                tensor
            )


def rebinding(model, tensor):
    model.fused[3:].copy_(tensor)
    model.other.data = model.other + 1
    model.loads = getattr(model, "loads", 0) + 1


LOADERS = {
    "moved": (lambda m, one: m.fused[3:].copy_(one.to(m.fused.device).clone()), "whole"),
    "by rows": (lambda m, one: [m.fused[3 + i].copy_(one[i]) for i in range(3)], "whole"),
    "rebinding": (rebinding, "whole"),
    "reordered": (lambda m, one: [m.fused[5 - i].copy_(one[i]) for i in range(3)], "in part"),
    "transposed": (lambda m, one: m.other.copy_(one.T), "in part"),
    "scaled": (lambda m, one: m.fused[3:].copy_(one * 2), CONVERTED),
    "changed afterwards": (lambda m, one: m.fused[3:].copy_(one).add_(1), CONVERTED),
    "kept elsewhere": (lambda m, one: torch.empty(3, 4).copy_(one), CONVERTED),
    "read": (lambda m, one: one[0, 0].item(), "the engine's loader refuses it"),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_dry_run_tells_how_a_tensor_is_held_and_changes_nothing(name):
    load, expected = LOADERS[name]
    model = Model(load)
    before = {key: one.clone() for key, one in model.state_dict().items()}
    found = placements.described(model, {"unknown": torch.ones(1)} | WEIGHTS)
    assert found.keys() == WEIGHTS.keys() and found["first"] == "whole"
    assert found["second"].startswith(expected)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert getattr(model, "loads", 1) == 1


def test_a_layer_that_may_be_repacked_after_loading_is_not_trusted():
    model = Model(LOADERS["moved"][0])
    model.quant_method = type("UnquantizedFusedMoEMethod", (), {})()
    assert "may repack" in placements.described(model, WEIGHTS)["first"]


@pytest.mark.parametrize("shape", [(3, 5), (64, 32), (8, 4096)])
def test_a_digest_follows_the_values_and_their_order_but_not_the_layout(shape):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    shifted = torch.cat([tensor.new_ones(1), tensor.flatten()])[1:].view(shape)
    assert len(set(digests([tensor, shifted, tensor.T.contiguous().T]))) == 1
    changed = [tensor, -tensor, tensor.flip(0), tensor.roll(4, 1), tensor[:0]]
    for row, column in itertools.product(range(3), range(4)):
        changed.append(tensor.clone())
        changed[-1][row, column] *= -1
        changed[-1][row - 1, column] *= -1
    assert len(set(digests(changed))) == len(changed)


@pytest.mark.slow
@pytest.mark.fake
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("sglang", "vllm")]
)
def test_every_tensor_of_the_common_families_is_held_whole(name, run_python, tmp_path):
    code = f"import pathlib, {placements.__name__} as p; p.main({name!r}, pathlib.{tmp_path!r})"
    output = run_python(code, launch.vllm_environment() | {"SGLANG_HOST_IP": "127.0.0.1"}).stdout
    found = json.loads(output.splitlines()[-1])
    assert [[*found[family]] for family in placements.FAMILIES] == [["whole"]] * len(found)
