"""A running `vllm serve` that idles: on a GPU, or over the fake driver with no model runner.

Each server starts once, and the tests of adapters and sharing use it too. On a GPU a cached prefix
changes the rounding, so the tests compare only requests that should find none.
"""

import contextlib
import gc
import json
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.engines import rigging
from tests.engines.adapters import push, random_lora, write_adapter
from tests.engines.models import write_llama
from tests.engines.servers import Refused, VllmServer, VllmWithoutKernels, until
from tests.idle import gpus
from tests.neighbour import RealNeighbour
from tests.rlhf.host_kernels import host_kernels
from tms_integrations import cli
from tms_integrations._engines.client.protocol import EngineError
from tms_integrations._engines.plugin.idle import Depth
from tms_integrations._native import nvml
from tms_integrations._neighbours import Need, Turns, read_notices
from tms_integrations.rlhf import Rollout, RolloutError
from tms_integrations.vllm._releases import Features

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

SHORT, SLOW = [1, 2, 3], [99, 1]
EVERYTHING = 1 << 60
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
CHAT = [{"role": "user", "content": "w1 w2 w3"}]
ROUTES = {
    "/v1/completions": {"prompt": SHORT, "max_tokens": 2},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 2},
    "/v1/messages": {"messages": CHAT, "max_tokens": 2},
    "/v1/responses": {"input": "w1 w2 w3", "max_output_tokens": 2},
}
ARGS = {
    "enable_memory_saver": None,  # The variable is enough.
    "served_model_name": "llama",
    "chat_template": "{% for message in messages %}{{ message.content }} {% endfor %}",
    "kv_cache_memory_bytes": None,  # vLLM then profiles the free memory.
    "num_gpu_blocks_override": 1024,
    "shutdown_timeout": 60,  # By default vLLM kills its core at once.
    "enable_lora": True,
    "max_lora_rank": 8,
}
VARIABLES = {"TMS_RESUME_TIMEOUT": "6s", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
BY_THE_CLOCK = {"TMS_IDLE_SLEEP": "300ms", "TMS_IDLE_RELEASE_CONTEXT": "600ms"}
LAYOUTS = {
    "one_rank": {},
    "tensor_ranks": {"tensor_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2},
    "replicas": {"data_parallel_size": 2, "api_server_count": 1},
}
MARKS = {"fake": [pytest.mark.fake], "gpu": [pytest.mark.gpu, pytest.mark.exclusive]}
SETTINGS = [
    pytest.param(
        (device, layout),
        id=f"{device}-{layout}",
        marks=marks + [pytest.mark.slow] * (device == "fake" and layout != "one_rank"),
    )
    for device, marks in MARKS.items()
    for layout in LAYOUTS
]


def write_model(folder, is_fake, seed):
    return write_llama(folder, seed=seed, **VllmWithoutKernels.SHAPE if is_fake else {})


@pytest.fixture(scope="module", params=SETTINGS)
def running(request, tmp_path_factory):
    (device, layout), folder = request.param, tmp_path_factory.mktemp("vllm")
    is_fake, args = device == "fake", ARGS | LAYOUTS[layout]
    env = VARIABLES | (BY_THE_CLOCK if layout == "one_rank" else {"TMS_IDLE_SLEEP": "forever"})
    if is_fake:
        env |= {"FAKE_GPUS_FOLDER": str(folder)}
    elif layout != "one_rank":
        env |= rigging.environment(folder, one_gpu=len(nvml.gpu_uuids()) == 1)
        args |= {"distributed_executor_backend": "mp", "disable_custom_all_reduce": True}
    kind = VllmWithoutKernels if is_fake else VllmServer
    server = kind(write_model(folder / "model", is_fake, 0), folder, args, env)
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(server):
        if is_fake:
            gpus.use_fake_gpus(folder, patch.setattr)
        server.wait()
        server.folder, server.is_fake, server.layout = folder, is_fake, layout
        server.tokens = server.complete(SHORT, 8)
        server.gpus = sorted({report["gpu"] for report in reports(server)})
        yield server


@pytest.fixture
def server(running):
    """Each test leaves it serving the tokens that it began with."""
    seen = len(running.log())
    yield running
    print(running.log()[seen:][-20_000:])
    assert running.complete(SHORT, 8) == running.tokens


def reports(server):
    return server.post("/collective_rpc", method="memory_saver_stats")["results"]


def idlers(server, figure):
    return [report["idle"][figure] for report in reports(server) if "idle" in report]


def total(server, figure):
    return sum(idlers(server, figure))


def states(server, tag):
    return {report["tags"][tag]["state"] for report in reports(server)}


def new_prompt():
    """It fills blocks of the cache. Returns a function that completes it."""
    salt = uuid.uuid4().hex
    return lambda server, **more: server.complete(list(range(10, 50)), 8, cache_salt=salt, **more)


@contextlib.contextmanager
def neighbours_turn(server, nbytes=lambda gpu: EVERYTHING):
    """The server has made room for a neighbour, and cannot wake until the block ends."""
    needs = {gpu: Need(0, nbytes(gpu)) for gpu in server.gpus}
    with contextlib.closing(Turns("the neighbour")) as turns:
        turns.describe(gpus=server.gpus)
        until(lambda: turns.take(needs, "wake"))
        yield


def fall_asleep(server):
    """As deeply as it can."""
    if server.layout == "one_rank":
        until(lambda: idlers(server, "depth") == [Depth.NO_CONTEXT])
    else:
        with neighbours_turn(server):
            assert states(server, "weights") == {"paused"}


@contextlib.contextmanager
def full_gpus(server):
    if server.is_fake:
        with contextlib.closing(gpus.Holdings(server.folder)) as holdings:
            holdings.set(dict.fromkeys(server.gpus, EVERYTHING))
            yield
        return
    if server.layout == "replicas" and len(server.gpus) > 1:
        pytest.skip("the neighbour fills only the first replica's GPU")
    neighbour = RealNeighbour()
    try:
        neighbour.fill()
        yield
    finally:
        neighbour.leave()


def begin_stream(server, prompt=SHORT, count=8):
    return server.begin(
        "/v1/completions", GREEDY | {"prompt": prompt, "max_tokens": count, "stream": True}
    )


def streamed_tokens(reply):
    events = [line.removeprefix(b"data: ") for line in reply.read().splitlines() if line][:-1]
    return [token for event in events for token in json.loads(event)["choices"][0]["token_ids"]]


def test_a_request_wakes_it_and_finds_no_stale_prefix(server):
    complete = new_prompt()
    tokens = complete(server)
    fall_asleep(server)
    wakes = total(server, "wakes")
    if server.layout == "one_rank" and not server.is_fake:
        assert server.gpu_bytes() == 0
    assert complete(server) == tokens
    assert total(server, "wakes") == wakes + 1


def test_every_route_waits_for_the_wake(server):
    with neighbours_turn(server):
        sent = [
            server.begin(route, body | {"model": "llama", "stream": stream})
            for route, body in ROUTES.items()
            for stream in (False, True)
        ]
        until(lambda: total(server, "waiting_requests") == len(sent))
    replies = [connection.getresponse() for connection in sent]
    assert [reply.status for reply in replies] == [200] * len(sent)
    events = replies[-1].read()
    assert events.startswith(b"event: response.created") and b"output_text.delta" in events


def test_probes_are_answered_and_do_not_wake_it(server, capsys):
    fall_asleep(server)
    before = idlers(server, "wakes"), idlers(server, "depth")
    for route in ("/health", "/ping", "/v1/models", "/version", *forward_probe(server)):
        server.request(route)
    assert json.loads(server.request("/is_sleeping")) == {"is_sleeping": False}
    line = f'tms_idle_depth{{worker="dp0"}} {before[1][0]}.0'
    until(lambda: line in server.request("/metrics"))
    cli.main(["stats", server.url])
    assert "paused" in capsys.readouterr().out
    assert (idlers(server, "wakes"), idlers(server, "depth")) == before


def forward_probe(server):
    return ["/health_generate"] * Features.of(
        json.loads(server.request("/version"))["version"]
    ).has_forward_probe


def test_probes_do_not_keep_it_awake(server):
    if server.layout != "one_rank":
        pytest.skip("this server has no idle time")
    routes = ["/health", "/metrics", *forward_probe(server)]

    def probe():
        for route in routes:
            server.request(route)
        return idlers(server, "depth") == [Depth.NO_CONTEXT]

    server.complete(SHORT, 1)
    until(probe)


def test_a_stream_outlasts_the_idle_time_and_a_neighbours_wish(server):
    count = 40 if server.is_fake else 900
    tokens = server.complete(SLOW, count)
    reply = begin_stream(server, SLOW, count).getresponse()
    with ThreadPoolExecutor() as threads:
        streamed = threads.submit(streamed_tokens, reply)
        with neighbours_turn(server):
            assert streamed.result() == tokens


def test_a_neighbour_gets_the_cache_alone_if_that_will_do(server):
    if server.layout in ("one_rank", "replicas"):
        pytest.skip("this server, or one of its replicas, may be asleep already")
    complete = new_prompt()
    tokens = complete(server)
    until(lambda: idlers(server, "state") == ["idle"])
    with neighbours_turn(server, lambda gpu: nvml.gpu_memory(gpu).free + (16 << 20)):
        assert (states(server, "kv_cache"), states(server, "weights")) == ({"paused"}, {"active"})
    assert complete(server) == tokens


def test_held_requests_wait_for_their_turn_or_are_aborted(server):
    with neighbours_turn(server):
        kept, aborted = begin_stream(server), begin_stream(server)
        until(lambda: total(server, "waiting_requests") == 2)
        aborted.close()
        until(lambda: total(server, "waiting_requests") == 1)
    assert streamed_tokens(kept.getresponse()) == server.tokens


def test_without_room_the_answer_is_503_and_the_server_lives(server):
    fall_asleep(server)
    calls = [(route, {"stream": stream}) for route in ROUTES for stream in (False, True)]
    calls += [("/v1/completions", more) for more in ({"n": 3}, {"prompt": [SHORT, SLOW]})]
    with full_gpus(server):
        sent = [server.begin(at, ROUTES[at] | {"model": "llama"} | more) for at, more in calls]
        with pytest.raises(Refused, match="can be made free"):
            server.post("/pause")
        for call, connection in zip(calls, sent, strict=True):
            reply = connection.getresponse()
            assert reply.status == 503, call
            assert "can be made free" in json.load(reply)["error"]["message"]
        server.request("/health")


def test_a_sleep_that_was_asked_for_takes_over_and_is_not_undone(server):
    fall_asleep(server)
    wakes = total(server, "wakes")
    server.release()
    queued = begin_stream(server)
    until(lambda: set(idlers(server, "state")) == {"asleep by request"})
    server.resume(["weights"])
    assert json.loads(server.request("/is_sleeping")) == {"is_sleeping": True}
    assert states(server, "kv_cache") == {"paused"} and total(server, "wakes") == wakes
    server.resume()
    assert streamed_tokens(queued.getresponse()) == server.tokens


def test_a_wake_that_was_asked_for_waits_for_its_turn(server):
    server.release()
    with ThreadPoolExecutor() as threads:
        with neighbours_turn(server):
            resumed = threads.submit(server.resume)
            until(lambda: any(one.ranks and one.queued_since for one in read_notices()))
            assert not resumed.done()
        resumed.result()


def test_it_idles_again_after_a_sleep_in_which_the_workers_were_called(server):
    client = server.client()
    server.release()
    assert client.status().released == {"weights", "kv_cache"}
    server.resume()
    until(lambda: "asleep by request" not in idlers(server, "state"), seconds=30)
    fall_asleep(server)


def test_a_sleep_of_the_workers_alone_is_not_undone(server):
    server.rpc("sleep", level=1)
    until(lambda: set(idlers(server, "state")) == {"asleep by request"})
    server.rpc("wake_up")
    fall_asleep(server)


def adapter_in(folder, server, seed, **options):
    width = json.loads(Path(server.model, "config.json").read_text())["hidden_size"]
    shapes = dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (width, width))
    return write_adapter(folder / f"adapter-{seed}", random_lora(seed, shapes, **options))


def test_a_pushed_adapter_serves_as_one_that_vllm_loads_itself(server, tmp_path):
    client, complete = server.client(), new_prompt()
    assert client.traits.adapter_obstacle is None and client.traits.max_adapter_rank == 8
    assert {"q_proj", "up_proj", "o_proj"} <= client.traits.adapter_targets
    seen = [complete(server)]
    for seed in (1, 2):
        adapter = adapter_in(tmp_path, server, seed)
        fall_asleep(server)
        own = {"lora_name": adapter.name, "lora_path": str(tmp_path / adapter.name)}
        server.request("/v1/load_lora_adapter", own)
        push(client, adapter)
        tokens = complete(server)
        assert tokens not in seen and client.status().weights.adapter == adapter.name
        seen.append(tokens)
        # There is one slot, so each of these evicts the other.
        assert complete(server, model=adapter.name) == tokens
        assert new_prompt()(server) == tokens
    assert new_prompt()(server, model="adapter-1") == seen[1]
    fall_asleep(server)
    assert complete(server) == seen[2]
    push(client, None)
    assert complete(server) == seen[0]


def test_an_adapter_that_does_not_fit_leaves_the_old_one(server, tmp_path):
    client = server.client()
    push(client, adapter_in(tmp_path, server, 3))
    tokens = server.complete(SHORT, 8)
    with pytest.raises(EngineError, match="max_lora_rank"):
        push(client, adapter_in(tmp_path, server, 4, rank=16))
    assert server.complete(SHORT, 8) == tokens
    with pytest.raises(EngineError, match=r"cannot adapt.*layers\.7"):
        push(client, adapter_in(tmp_path, server, 5, layers=(0, 7)))
    assert server.complete(SHORT, 8) == tokens != server.tokens
    assert client.status().weights.adapter == "adapter-3"
    push(client, None)


def test_a_whole_push_keeps_the_adapter(server, tmp_path):
    def step(model):
        client.drain(abort=False)
        client.release(["weights", "kv_cache", "cuda_graph"], keep_weights=False)
        client.resume(["weights"])
        outcome = client.reload(model)
        assert not (outcome.failure or outcome.unused or outcome.undefined)
        client.commit(0)
        client.serve()
        return server.complete(SHORT, 8)

    client = server.client()
    push(client, adapter_in(tmp_path, server, 6))
    tokens = server.complete(SHORT, 8)
    assert step(write_model(tmp_path / "other", server.is_fake, 1)) != tokens
    assert step(server.model) == tokens
    push(client, None)


def trainers_model(server):
    """On the meta device, with adapters on the layers that `adapter_in` names."""
    peft = pytest.importorskip("peft")
    config = transformers.AutoConfig.from_pretrained(server.model)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    options = {"target_modules": ["q_proj", "o_proj"], "layers_to_transform": [0, 1]}
    return peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=8, **options))


def step_to(rollout, model, folder, during=lambda: None):
    """A step in which the model's adapter becomes the one in `folder`."""
    from peft import set_peft_model_state_dict

    with rollout.step(model):
        during()
        set_peft_model_state_dict(model, load_file(folder / "adapter_model.safetensors"))


def tokens_with(server, adapter):
    client = server.client()
    push(client, adapter)
    tokens = server.complete(SHORT, 8)
    push(client, None)
    return tokens


def test_a_step_sends_only_the_adapter(server, tmp_path):
    expected = tokens_with(server, adapter := adapter_in(tmp_path, server, 7))
    model = trainers_model(server).to_empty(device="cpu").bfloat16()
    weights = load_file(Path(server.model, "model.safetensors"))
    with torch.no_grad():
        for name, parameter in model.get_base_model().named_parameters():
            parameter.copy_(weights.get(name.replace(".base_layer", ""), torch.zeros(())))
    rollout = Rollout(server.url, checkpoint_dir=tmp_path)
    with host_kernels():
        step_to(rollout, model, tmp_path / adapter.name)
    assert server.complete(SHORT, 8) == expected
    assert rollout.last_step["push"].bytes <= 4 * model.get_nb_trainable_parameters()[0]
    push(server.client(), None)


def test_a_trainer_shares_its_weights(server, tmp_path):
    def check_that_only_the_cache_is_released():
        assert (states(server, "kv_cache"), states(server, "weights")) == ({"paused"}, {"active"})

    def neighbour_gets_the_weights():
        with neighbours_turn(server):
            return states(server, "weights") == {"paused"}

    expected = tokens_with(server, adapter := adapter_in(tmp_path, server, 8))
    model, rollout = trainers_model(server), Rollout(server.url, checkpoint_dir=tmp_path)
    fall_asleep(server)
    with host_kernels():
        if server.layout in ("tensor_ranks", "pipeline"):
            with pytest.raises(RolloutError, match="cannot share"):
                rollout.share_weights(model)
            return
        rollout.share_weights(model)
        name = "model.layers.1.self_attn.v_proj.weight"
        own = load_file(Path(server.model, "model.safetensors"))[name]
        assert torch.equal(model.get_base_model().get_parameter(name).cpu(), own)
        step_to(rollout, model, tmp_path / adapter.name, check_that_only_the_cache_is_released)
    assert server.complete(SHORT, 8) == expected

    for call in (server.release, lambda: server.load_weights(server.model)):
        with pytest.raises(Refused, match="shares them"):
            call()
        assert server.complete(SHORT, 8) == expected
    with neighbours_turn(server):
        assert "active" in states(server, "weights") and states(server, "kv_cache") == {"paused"}
    assert server.complete(SHORT, 8) == expected

    del model, rollout
    gc.collect()
    until(neighbour_gets_the_weights)
    server.release()
    assert states(server, "weights") == {"paused"}
    server.resume()
    assert server.complete(SHORT, 8) == expected
    push(server.client(), None)


@pytest.mark.slow
def test_it_ends_cleanly_from_its_deepest_sleep(running):
    """This comes last."""
    fall_asleep(running)
    processes = running.processes()
    running.process.send_signal(signal.SIGTERM)
    running.process.wait(timeout=120)
    until(lambda: not any(map(is_alive, processes)))
    assert "force kill" not in running.log()
    assert not [one for one in read_notices() if one.pid in {each.pid for each in processes}]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
