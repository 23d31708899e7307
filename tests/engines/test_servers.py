"""Real servers on a real GPU. Each starts once, and every test leaves it serving."""

import contextlib
import json
import re
import threading
import time
from pathlib import Path

import pytest

from tests.engines.models import weight_bytes
from tests.engines.servers import Refused, SGLangServer, VllmServer
from tms_integrations import cli

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

MIB = 1 << 20
WAIT_SECONDS = 2
# Plain sleep mode with vLLM's own defaults: graphs stay, and vLLM manages the KV cache itself.
PLAIN_SLEEP_MODE = {
    "enable_memory_saver": None,
    "enable_sleep_mode": True,
    "kv_cache_memory_bytes": None,
}
LAUNCHES = {
    "sglang-default": (SGLangServer, {"enable_metrics": True}),
    "sglang-budget": (SGLangServer, {"enable_metrics": True}),
    "vllm-budget": (VllmServer, {}),
    "vllm-plain": (VllmServer, PLAIN_SLEEP_MODE),
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=getattr(pytest.mark, name.split("-")[0])) for name in LAUNCHES
    ],
)
def server(request, model, tmp_path_factory):
    kind, args = LAUNCHES[request.param]
    budget = weight_bytes(model) // 2 if request.param.endswith("budget") else None
    env = {"TMS_RESUME_TIMEOUT": str(WAIT_SECONDS), "TMS_HOST_LIMIT": str(budget or "")}
    with contextlib.closing(kind(model, tmp_path_factory.mktemp("server"), args, env)) as server:
        server.wait()
        server.budget = budget
        server.tags = ["weights"]
        if args is not PLAIN_SLEEP_MODE:
            server.tags += ["kv_cache", server.graph_tag]
        server.tokens = server.generate()
        yield server


@pytest.fixture(autouse=True)
def _show_new_log_lines(server):
    seen = len(server.log())
    yield
    print(server.log()[seen:])


def states(server):
    tags = server.stats()["tags"]
    return {tag: tags[tag]["state"] for tag in server.tags}


def metric(server, name, **labels):
    from prometheus_client.parser import text_string_to_metric_families

    (value,) = [
        sample.value
        for family in text_string_to_metric_families(server.request("/metrics"))
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
    return value


def test_our_core_holds_the_engines_memory(server):
    tags = server.stats()["tags"]
    assert tags["weights"]["device_bytes"] >= 0.99 * weight_bytes(server.model)
    assert all(tags[tag]["device_bytes"] > 0 for tag in server.tags)
    assert len(re.findall(r"tms-integrations \S+ manages the GPU memory of", server.log())) == 1
    libraries = "".join(Path(f"/proc/{each.pid}/maps").read_text() for each in server.processes())
    assert "libtmsi_core" in libraries
    assert "torch_memory_saver_hook" not in libraries
    assert "libtmsi_hook" not in libraries


def test_release_frees_the_tags_and_resume_gives_the_same_tokens(server):
    for _ in range(3):
        tagged = sum(stats["device_bytes"] for stats in server.stats()["tags"].values())
        awake = server.gpu_bytes()
        server.release()
        assert set(states(server).values()) == {"paused"}
        assert awake - server.gpu_bytes() >= tagged - 16 * MIB
        server.resume()
        assert server.generate() == server.tokens
    for verb in ("released", "resumed"):
        assert re.search(rf"{verb} .*weights \([\d.]+ .iB\).* in [\d.]+ s", server.log())


def test_new_weights_load_after_the_parameters_were_dropped(server, other_model):
    """The rotary tables are in no checkpoint, so equal tokens show that they were kept."""
    for folder in (other_model, server.model):
        server.release(keep_parameters=False)
        weights = server.stats()["tags"]["weights"]
        assert weights["host_bytes"] + weights["disk_bytes"] < 0.25 * weights["size_bytes"]
        server.resume(["weights"])
        assert states(server)["weights"] == "active"
        assert states(server).get("kv_cache", "paused") == "paused"
        server.load_weights(folder)
        server.resume()
        assert (server.generate() == server.tokens) == (folder == server.model)


def test_the_backup_stays_within_the_host_budget(server):
    server.release()
    tags = server.stats()["tags"]
    server.resume()
    if server.budget:
        assert 0 < sum(stats["host_bytes"] for stats in tags.values()) <= server.budget
        assert tags["weights"]["disk_bytes"] > 0
    else:
        assert tags["weights"]["host_bytes"] > 0
        assert tags["weights"]["disk_bytes"] == 0
    assert server.generate() == server.tokens


def test_metrics_follow_a_release(server):
    pauses = metric(server, "tms_moves_total", tag="weights", move="pause")
    size = metric(server, "tms_tag_size_bytes", tag="weights")
    assert metric(server, "tms_tag_bytes", tag="weights", place="gpu") >= size > 0
    server.release()
    assert metric(server, "tms_tag_bytes", tag="weights", place="gpu") == 0
    assert metric(server, "tms_tag_paused", tag="weights") == 1
    assert metric(server, "tms_moves_total", tag="weights", move="pause") == pauses + 1
    assert metric(server, "tms_move_seconds_total", tag="weights", move="pause") > 0
    server.resume()
    assert metric(server, "tms_tag_paused", tag="weights") == 0


def test_the_stats_command_prints_the_table(server, capsys):
    server.release()
    try:
        assert cli.main(["stats", server.url]) == 0
        assert re.search(r"weights +paused", capsys.readouterr().out)
        assert cli.main(["stats", "--json", server.url]) == 0
        assert json.loads(capsys.readouterr().out)[0]["tags"]["weights"]["state"] == "paused"
    finally:
        server.resume()


def test_the_kv_cache_alone_is_released(server):
    awake = server.gpu_bytes()
    if isinstance(server, VllmServer):
        server.post("/pause")
        server.post("/release_kv_cache_memory")
    else:
        server.post("/release_memory_occupation", tags=["kv_cache"])
    assert states(server)["weights"] == "active"
    assert awake - server.gpu_bytes() >= 128 * MIB
    server.resume(["kv_cache"])
    assert server.generate() == server.tokens


@contextlib.contextmanager
def full_gpu(leave):
    """Holds all but about `leave` bytes. Yields a function that lets go early."""
    import torch

    held = [torch.empty(torch.cuda.mem_get_info()[0] - leave, dtype=torch.uint8, device="cuda")]

    def let_go():
        held.clear()
        torch.cuda.empty_cache()

    try:
        yield let_go
    finally:
        let_go()


@pytest.mark.exclusive
def test_a_resume_that_meets_a_full_gpu_fails_and_later_succeeds(server):
    server.release()
    asleep = server.gpu_bytes()
    # The weights fit, the KV cache does not: a resume tag by tag would stop half way.
    tags = server.stats()["tags"]
    room = sum(stats["size_bytes"] for tag, stats in tags.items() if tag != "kv_cache") + 96 * MIB
    with full_gpu(leave=room) as let_go:
        with pytest.raises(Refused, match=r"(?i)free") as refusal:
            server.resume()
        assert refusal.value.status >= 500
        assert set(states(server).values()) == {"paused"}
        assert server.gpu_bytes() <= asleep + 16 * MIB
        if "kv_cache" in server.tags:
            assert metric(server, "tms_move_failures_total", tag="kv_cache") == 1

        neighbour = threading.Thread(target=lambda: (time.sleep(WAIT_SECONDS / 4), let_go()))
        neighbour.start()
        server.resume()
        neighbour.join()
    assert server.generate() == server.tokens
