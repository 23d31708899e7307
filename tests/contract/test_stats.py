"""stats(): the figures, and the table that answers "why is the GPU still in use?"."""

import json
import re

import pytest
import torch

from tests.support import (
    CHUNK,
    GiB,
    MiB,
    allocate,
    holds,
    noise,
    place,
    real_gpu,
    settle,
    used_bytes,
)


def test_the_figures_follow_a_cycle(saver, tag, device):
    size = 8 * CHUNK
    tensor = place(saver, tag, device, noise(size))
    kept = (0, size) if device == "cpu" else (size, 0)

    def figures():
        stats = saver.stats()[tag]
        assert stats.size_bytes == tensor.nbytes and not stats.undefined and stats.failures == 0
        places = stats.device_bytes, stats.host_bytes, stats.disk_bytes
        return stats.state, *places, stats.last_move_bytes, stats.pauses, stats.resumes

    assert figures() == ("active", size, 0, 0, 0, 0, 0)
    saver.pause(tag)
    assert figures() == ("paused", 0, *kept, size, 1, 0)
    paused = saver.stats()[tag]
    assert paused.last_move_seconds == paused.pause_seconds > 0 == paused.resume_seconds
    saver.resume(tag)
    assert figures() == ("active", size, *kept, size, 1, 1)
    resumed = saver.stats()[tag]
    assert resumed.last_move_seconds == resumed.resume_seconds > 0
    assert paused.state == "paused", "a snapshot must not change"


def test_dropped_contents_are_reported_as_undefined(saver, tag, device):
    tensor = place(saver, tag, device, noise(MiB), keep="none")
    assert not saver.stats()[tag].undefined
    saver.pause(tag)
    saver.resume(tag)
    assert saver.stats()[tag].undefined and tensor.nbytes
    (row,) = [line for line in str(saver.stats()).splitlines() if f"{tag} " in line]
    assert "undefined" in row


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn]
)
def test_the_debug_option_fills_dropped_memory_with_nan(saver, tag, device, dtype, monkeypatch):
    monkeypatch.setenv("TMS_POISON", "1")
    data = noise(3 * MiB)
    dropped, kept = (place(saver, tag, device, data, keep) for keep in ("none", "host"))
    saver.pause(tag)
    saver.resume(tag)
    assert dropped.cpu().view(dtype).float().isnan().all() and holds(kept, data)


@pytest.mark.cuda
@pytest.mark.exclusive
def test_tagged_and_untagged_bytes_agree_with_the_driver(saver, new_tag):
    unit, tag = GiB if real_gpu() else 64 * MiB, new_tag()
    allocate(saver, new_tag(), "cuda", 0)
    settle()
    start, untagged = used_bytes("cuda"), saver.stats().untagged_bytes
    inside = allocate(saver, tag, "cuda", 2 * unit, keep="none")
    outside = torch.empty(unit, dtype=torch.uint8, device="cuda")
    settle()
    for on_device, verb in (inside.nbytes, saver.pause), (0, saver.resume):
        stats = saver.stats()
        assert (stats[tag].size_bytes, stats[tag].device_bytes) == (inside.nbytes, on_device)
        assert stats.untagged_bytes - untagged == outside.nbytes
        assert abs(used_bytes("cuda") - start - on_device - outside.nbytes) <= 8 * MiB
        verb(tag)


@pytest.mark.cuda
def test_a_plain_capture_inside_a_region_counts_as_untagged(saver, tag):
    source, graph = torch.empty(40 * MiB, dtype=torch.uint8, device="cuda"), torch.cuda.CUDAGraph()
    with saver.region(tag):
        settle()
        before = saver.stats().untagged_bytes
        with torch.cuda.graph(graph):
            output = source.clone()
    stats = saver.stats()
    assert stats[tag].device_bytes + stats.untagged_bytes - before >= output.nbytes


def test_printing_gives_a_short_table(run_python, device):
    lines = run_python(f"""
        from tests.support import *
        from tms_integrations import torch_memory_saver as saver

        weights = place(saver, "weights", "{device}", noise(48 * MiB))
        cache = allocate(saver, "kv {{0}} %s", "{device}", 64 * MiB, keep="none")
        outside = torch.empty(100 * MiB, dtype=torch.uint8, device="{device}")
        saver.pause("weights")
        print(saver.stats())
    """).stdout.splitlines()
    assert len(lines) <= 8 and max(map(len, lines)) <= 100
    assert any(re.match(r"weights +paused .*48(\.0+)? MiB", line) for line in lines), lines
    assert any(re.match(r"kv \{0\} %s +active .*64(\.0+)? MiB", line) for line in lines), lines
    if device == "cuda":
        assert any(re.search(r"outside.* 1\d\d(\.\d+)? MiB", line) for line in lines), lines


def test_the_figures_can_go_into_json(saver, tag, device):
    tensor = allocate(saver, tag, device, 4 * CHUNK)
    text = json.dumps(saver.stats().as_dict())
    assert tag in text and str(saver.stats()[tag].size_bytes) in text and tensor.nbytes


def test_reading_the_stats_starts_no_cuda(run_python):
    run_python("""
        import torch
        from tms_integrations import torch_memory_saver as saver

        stats = saver.stats()
        assert (len(stats), stats.untagged_bytes) == (0, 0) and str(stats)
        assert not torch.cuda.is_initialized()
    """)


@pytest.mark.cuda
def test_the_largest_tensors_outside_any_tag_are_named(saver, tag):
    def empty(mebibytes):
        return torch.empty(mebibytes * MiB // 4, device="cuda")

    class Policy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ParameterList([empty(300)])

    model = Policy()
    weight = model.layers[0]
    weight.grad = empty(301)[: len(weight)]
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[weight]["momentum"] = empty(302)
    logits, batches = empty(303), [empty(304)]
    with saver.region(tag):
        tagged = empty(305)
    saver.pause(tag)
    assert "stats(largest=10)" in str(saver.stats()) and not saver.stats().largest_untagged
    stats = saver.stats(largest=5)
    assert [(one.name, one.nbytes // MiB) for one in stats.largest_untagged] == [
        ("batches[0]", 304),
        ("logits", 303),
        ("SGD's momentum of Policy.layers.0", 302),
        ("Policy.layers.0.grad", 301),
        ("Policy.layers.0", 300),
    ]
    assert "303.00 MiB  logits" in str(stats) and tagged.nbytes > batches[0].nbytes > logits.nbytes
    assert stats.as_dict()["largest_untagged"][1]["name"] == "logits"
