"""The benchmark's checks, sums and plumbing. Nothing here judges a time."""

import json
import random
import sys
from collections import defaultdict
from contextlib import nullcontext

import pytest
import torch

from benchmarks import plan, report, suites, targets, workloads
from benchmarks.results import Results
from tests.compat.launch import run

TINY = plan.Options(repeats=1, shrink=4000)
BENCHMARKS = [sys.executable, "-m", "benchmarks"]


class Idle:
    """A contender that leaves memory alone."""

    device, api = "cpu", None

    def region(self, tag, keep):
        return nullcontext()

    def pause(self, tag):
        pass

    resume = pause


def test_the_weights_have_the_size_of_llama_3_8b():
    assert (len(workloads.WEIGHTS_8B), sum(workloads.WEIGHTS_8B)) == (291, 8_030_261_248)
    assert 2 * sum(workloads.layers_of(64e9)) == 64e9


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("random_bits", [False, True])
def test_one_flipped_bit_is_caught(batch, random_bits):
    load = workloads.Workload(Idle(), "", "host", [4096] * 7, batch=batch, random_bits=random_bits)
    load.check()
    load.tensors[4].view(torch.int16)[-1] ^= 1
    with pytest.raises(workloads.WrongContentsError):
        load.check()


def test_a_stale_backup_is_caught_and_a_hundredth_changes():
    load = workloads.Workload(Idle(), "", "host", [4] * 100 + [4096] * 100)
    stale = [tensor.clone() for tensor in load.tensors]
    nbytes = load.change_some(0.01, random.Random(1))
    changed = [new for new, old in zip(load.tensors, stale, strict=True) if not new.equal(old)]
    assert len(changed) >= 2
    assert load.nbytes / 100 <= nbytes == sum(t.nbytes for t in changed) <= load.nbytes / 50
    for tensor, old in zip(load.tensors, stale, strict=True):
        tensor.copy_(old)
    with pytest.raises(workloads.WrongContentsError):
        load.check()


@pytest.fixture
def results():
    """Real suites' figure names, with every sample set to 1."""
    figures = defaultdict(dict)
    for name in ("weights", "incompressible", "discard", "small", "disk", "scale"):
        for case in plan.SUITES[name].cases:
            found = defaultdict(list)
            contender = Idle()
            contender.api = type("Api", (), {"stats": None})
            suites.BY_NAME[name](contender, TINY, found, *filter(None, [case]))
            for column in [case] if case else plan.SUITES[name].contenders:
                figures[name][column] = {figure: [1.0] for figure in found}
    return Results(figures=dict(figures))


def test_every_target_finds_its_figures(results):
    assert [target.name for target in targets.evaluate(results) if target.value is None] == []


def test_targets_take_the_best_peer_and_the_median(results):
    weights = results.figures["weights"]
    for column, samples in {"upstream": [9], "upstream-retain": [3], "vllm": [8]}.items():
        weights[column]["first pause seconds"] = samples
    weights["ours"]["first pause seconds"] = [0.5]
    weights["ours"]["resume seconds"] = [0.1, 0.7, 5]
    weights["ours"]["host bytes"] = [0.1, 0.1, 0.8]
    found = {t.name.partition(":")[0]: (t.value, t.met) for t in targets.evaluate(results)}
    assert found["First pause"] == (6, False)
    assert found["Resume"] == (0.7, True)
    assert found["Host memory"] == (0.8, False)


def test_a_missing_contender_is_never_a_met_target():
    results = Results(figures={"weights": {"ours": {"first pause seconds": [0.5]}}})
    assert {target.met for target in targets.evaluate(results)} == {None}
    assert "not measured" in report.markdown(results)


def test_redraw_writes_tables_json_and_plot(results, tmp_path):
    pytest.importorskip("matplotlib")
    results.save(tmp_path / "earlier.json", [])
    printed = run([*BENCHMARKS, "--redraw", tmp_path / "earlier.json", "--output", tmp_path]).stdout
    assert printed.strip() == (tmp_path / "results.md").read_text().strip()
    assert "MISSED" in printed and json.loads((tmp_path / "results.json").read_text())["targets"]
    assert "Pause, weights unchanged" in (tmp_path / "comparison.svg").read_text()


@pytest.mark.cuda
def test_a_suite_runs_in_its_process_and_a_failure_is_reported(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    pytest.importorskip("huggingface_hub")
    command = [*BENCHMARKS, "--suites", "trained", "--model", tmp_path, "--output", tmp_path]
    command += ["--folder", tmp_path]
    failed = run(command, check=False)
    assert failed.returncode == 1 and "has no .safetensors files" in failed.stdout

    weights = {"weight": torch.randn(2**23, generator=torch.manual_seed(0)).bfloat16()}
    safetensors.save_file(weights, tmp_path / "model.safetensors")
    run(command)
    figures = json.loads((tmp_path / "results.json").read_text())["figures"]["trained"]["ours"]
    assert 0.66 < figures["packed bytes"][0] / figures["data bytes"][0] < 0.75


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--suites", "weights,wieghts"], "wieghts"),
        (["--suites", "replay", "--contenders", "vllm"], "none of these"),
        (["--repeats", "0"], "'0'"),
        (["--folder", "/no/such/folder"], "/no/such/folder"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, message):
    result = run([*BENCHMARKS, "--output", tmp_path, *arguments], check=False)
    assert result.returncode == 2 and message in result.stderr
