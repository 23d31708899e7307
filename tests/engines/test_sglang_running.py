"""Idling and adapters in a whole SGLang server: on a GPU, or on the CPU over the fake driver.

Each server starts once. Every test finds it in its deepest sleep, and leaves it serving.
"""

import contextlib
import gc
import json
import logging
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engines import rigging
from tests.engines.adapters import push, random_lora, write_adapter
from tests.engines.models import write_llama
from tests.engines.servers import Refused, SGLangServer, until
from tests.engines.sglang_on_cpu import CpuServer
from tests.idle.gpus import use_fake_gpus
from tests.rlhf.host_kernels import host_kernels
from tms_integrations._engines.client.protocol import TAGS, EngineError
from tms_integrations._engines.plugin.idle import Depth, Idler
from tms_integrations._native import nvml
from tms_integrations._neighbours import read_notices
from tms_integrations.errors import MemorySaverError
from tms_integrations.rlhf import Rollout
from tms_integrations.sglang import _SUPPORT

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]

SMALL = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.25,
}
PROMPT = list(range(10, 30))
GREEDY = {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}
RANK = 8
ADAPTED = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj")
ARGS = {
    "enable_memory_saver": None,  # The variable is enough.
    "enable_weights_cpu_backup": None,
    "disable_custom_all_reduce": True,
    "enable_metrics": True,
    "enable_streaming_session": True,
}
LORA = {"enable_lora": True, "max_lora_rank": 16, "lora_target_modules": list(ADAPTED)}
VARIABLES = {
    "TMS_IDLE_SLEEP": "0.2s",
    "TMS_IDLE_RELEASE_CONTEXT": "0.3s",
    "TMS_RESUME_TIMEOUT": "6s",
}
LAYOUTS = {
    "one_rank": LORA | {"sleep_on_idle": True},
    "tensor_ranks": LORA | {"tp_size": 2},
    "pipeline": LORA | {"pp_size": 2},
    "replicas": LORA | {"dp_size": 2},
    "rust": {},  # That front end has no LoRA.
}
ON_GPU = [pytest.mark.gpu, pytest.mark.exclusive]
RUSTS_STATUSES = {"plain": 503, "batch": 200, "stream": 200, "resume": 500, "control": 500}
NEED_1_0 = ("pipeline", "rust")
IS_OLD = _SUPPORT.installed_release() < (1, 0)


def settings():
    for layout in LAYOUTS:
        marks = [pytest.mark.skipif(IS_OLD and layout in NEED_1_0, reason="needs SGLang 1.0")]
        slow = [] if layout == "one_rank" else [pytest.mark.slow]
        yield pytest.param(
            (False, layout), id=f"cpu-{layout}", marks=[*marks, *slow, pytest.mark.fake]
        )
        yield pytest.param((True, layout), id=f"gpu-{layout}", marks=[*marks, *ON_GPU])


@contextlib.contextmanager
def started(on_gpu, folder, args, variables):
    with pytest.MonkeyPatch.context() as patch:
        if on_gpu:
            server = SGLangServer(write_llama(folder / "model"), folder, args, variables)
        else:
            use_fake_gpus(folder, patch.setattr)
            server = CpuServer(write_llama(folder / "model", **SMALL), folder, args, variables)
        with contextlib.closing(server):
            yield server.wait()


@pytest.fixture(scope="module", params=list(settings()))
def running(request, tmp_path_factory):
    (on_gpu, layout), folder = request.param, tmp_path_factory.mktemp("sglang")
    args, variables = ARGS | LAYOUTS[layout], dict(VARIABLES)
    if layout == "rust":
        variables["SGLANG_RUST_SERVER"] = "1"
    elif layout != "one_rank":
        variables |= rigging.environment(folder, one_gpu=not on_gpu or len(nvml.gpu_uuids()) == 1)
    if layout == "replicas":  # On one GPU, the second would wait while the first expects a warm-up.
        args["skip_server_warmup"] = True
    with started(on_gpu, folder, args, variables) as server:
        server.on_gpu, server.layout = on_gpu, layout
        server.tolerance = 0.15 if on_gpu else 0.001  # for bf16 and for fp32
        several = layout in ("tensor_ranks", "pipeline")
        server.deepest = Depth.NO_WEIGHTS if several else Depth.NO_CONTEXT
        fall_asleep(server)
        server.tokens = generate(server)["output_ids"]
        server.scores = scores(server)
        yield server


@pytest.fixture
def server(running):
    seen = len(running.log())
    try:
        fall_asleep(running)
        yield running
    finally:
        print(running.log()[seen:][-8000:])


@pytest.fixture
def client(server):
    return server.client()


@pytest.fixture
def with_lora(server, client):
    if server.layout == "rust":
        pytest.skip(client.traits.adapter_obstacle)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@contextlib.contextmanager
def neighbour_starting(server):
    """Inside, the server has given way, and cannot wake."""
    with contextlib.closing(Idler("the neighbour", "dp0", logging.getLogger())) as idler:
        idler.start((gpu, 1.0) for notice in notices(server) for gpu in notice.gpus)
        yield


def notices(server):
    """What neighbours know of each replica."""
    pids = {process.pid for process in server.processes()}
    return [notice for notice in read_notices() if notice.pid in pids and notice.ranks]


def samples(server, name):
    """The Rust front end hides the plugin's report, so these tests read the metrics."""
    from prometheus_client.parser import text_string_to_metric_families

    lines = [line for line in server.request("/metrics").splitlines() if line.startswith(name)]
    return [
        one for kind in text_string_to_metric_families("\n".join(lines)) for one in kind.samples
    ]


def figures(server, name):
    """One for each replica."""
    return sorted(sample.value for sample in samples(server, f"tms_idle_{name}"))


def paused_tags(server):
    return {sample.labels["tag"] for sample in samples(server, "tms_tag_paused") if sample.value}


def is_asleep(server):
    return set(figures(server, "depth")) == {server.deepest}


def fall_asleep(server):
    until(lambda: is_asleep(server))


def generate(server, **fields):
    return server.post("/generate", **{"input_ids": PROMPT, "sampling_params": GREEDY} | fields)


def scores(server):
    """Some log-probabilities of a prefill and two decode steps, whose tokens are forced."""
    forced = GREEDY | {"logit_bias": {"7": 30}}
    asked = {"return_logprob": True, "token_ids_logprob": list(range(40, 72))}
    reply = generate(server, sampling_params=forced, **asked)
    steps = reply["meta_info"]["output_token_ids_logprobs"]
    found = torch.tensor([[entry[0] for entry in step] for step in steps])
    return found - found.mean(dim=1, keepdim=True)


def distance(server, expected):
    """Of the server's scores from `expected`. Rounding alone keeps it below 1."""
    return float((scores(server) - expected).abs().mean()) / server.tolerance


def test_a_request_wakes_it_and_finds_no_stale_prefix(server):
    if server.on_gpu and server.deepest == Depth.NO_CONTEXT:
        assert server.gpu_bytes() == 0
    wakes = sum(figures(server, "wakes_total"))
    reply = generate(server)
    assert reply["output_ids"] == server.tokens and reply["meta_info"]["cached_tokens"] == 0
    assert sum(figures(server, "wakes_total")) == wakes + 1
    fall_asleep(server)
    replies = generate(server, input_ids=[PROMPT, PROMPT[::-1]])
    assert [len(one["output_ids"]) for one in replies] == [3, 3]
    assert distance(server, server.scores) < 1


def test_probes_are_answered_and_leave_it_asleep(server, threads):
    wakes = figures(server, "wakes_total")
    routes = ["/health", "/health_generate", "/v1/models", "/model_info", "/server_info"]
    list(threads.map(server.request, routes))
    server.request("/flush_cache", {})

    def unreceived():
        loads = json.loads(server.request("/v1/loads"))["loads"]
        return sum(load.get("num_unreceived_reqs", 0) for load in loads)

    until(lambda: unreceived() == 0)
    assert is_asleep(server) and figures(server, "wakes_total") == wakes


def test_probes_do_not_keep_it_awake(server, threads):
    """SGLang takes a second over each probe, so several are kept under way."""
    probes = []

    def is_asleep_amid_probes():
        if sum(not probe.done() for probe in probes) < 8:
            probes.append(threads.submit(server.request, "/health_generate"))
        time.sleep(0.07)
        return is_asleep(server)

    generate(server)
    until(is_asleep_amid_probes)
    for probe in probes:
        probe.result()


def test_a_session_lasts_through_a_sleep(server):
    if server.layout == "replicas":
        pytest.skip("SGLang keeps a session on one replica only")
    session = {"id": server.post("/open_session", capacity_of_str_len=1000, streaming=True)}
    generate(server, session_params=session)
    fall_asleep(server)
    second = generate(server, input_ids=[5, 6], session_params=session)
    server.request("/close_session", {"session_id": session["id"]})
    fall_asleep(server)
    whole = generate(server, input_ids=[*PROMPT, *server.tokens, 5, 6])
    assert second["output_ids"] == whole["output_ids"]


def test_a_held_request_can_be_aborted_and_the_others_are_served(server, threads):
    with neighbour_starting(server):
        doomed, spared = (threads.submit(generate, server, rid=rid) for rid in ("one", "two"))
        until(lambda: sum(figures(server, "waiting_requests")) == 2)
        server.request("/abort_request", {"rid": "one"})
        assert doomed.result()["meta_info"]["finish_reason"]["type"] == "abort"
        assert not spared.done()
    assert spared.result()["output_ids"] == server.tokens


def test_a_stream_is_finished_before_the_engine_gives_way(server):
    count = 900 if server.on_gpu else 60
    sampling = GREEDY | {"max_new_tokens": count}
    body = {"input_ids": PROMPT, "sampling_params": sampling, "stream": True}
    begun = server.begin("/generate", body)
    with contextlib.closing(begun):
        stream = begun.getresponse()
        stream.readline()
        with neighbour_starting(server):
            assert min(figures(server, "depth")) >= Depth.NO_WEIGHTS
            *_, last, _ = stream.read().decode().split("data: ")
    assert json.loads(last)["meta_info"]["completion_tokens"] == count


def test_without_room_callers_get_the_cause_and_the_server_lives(server, threads):
    def answer(route, body):
        with contextlib.closing(server.begin(route, body)) as connection:
            reply = connection.getresponse()
            assert "the neighbour" in reply.read().decode(), route
            return reply.status

    plain = {"input_ids": PROMPT, "sampling_params": GREEDY}
    calls = {
        "plain": ("/generate", plain),
        "batch": ("/generate", plain | {"input_ids": [PROMPT, PROMPT]}),
        "stream": ("/generate", plain | {"stream": True}),
        "resume": ("/resume_memory_occupation", {}),
        "control": ("/weights_checker", {"action": "reset_tensors"}),
    }
    if server.layout != "rust":
        calls["openai"] = ("/v1/completions", {"model": "", "prompt": PROMPT, "stream": True})
    with neighbour_starting(server):
        update = threads.submit(server.load_weights, server.model)
        statuses = dict(
            zip(calls, threads.map(lambda call: answer(*call), calls.values()), strict=True)
        )
        assert statuses == (
            RUSTS_STATUSES if server.layout == "rust" else dict.fromkeys(calls, 503)
        )
        with pytest.raises(Refused, match="the neighbour"):
            update.result()
        server.request("/health")
    assert generate(server)["output_ids"] == server.tokens


def test_a_release_that_is_asked_for_takes_the_sleep_over_and_is_not_undone(
    server, client, threads
):
    assert client.status().released == frozenset()
    wakes = figures(server, "wakes_total")
    server.release()
    assert client.status().released == (set(TAGS) if client.traits.verifies else set())
    if not IS_OLD:  # Older releases would run the request on released memory.
        reply = threads.submit(generate, server)
        until(lambda: "Holding a request" in server.log())
    server.resume(["weights"])
    assert {notice.state for notice in notices(server)} == {"asleep by request"}
    assert paused_tags(server) == {"kv_cache", "cuda_graph"}
    assert figures(server, "wakes_total") == wakes
    server.resume(["kv_cache"])  # This is how trainers that know of two tags end a step.
    assert client.status().released == frozenset()
    assert (generate(server) if IS_OLD else reply.result())["output_ids"] == server.tokens


def test_a_release_of_the_cache_leaves_the_weights_ready_for_an_update(server, client):
    client.release(["kv_cache"], keep_weights=True)
    assert paused_tags(server) == {"kv_cache"}
    server.load_weights(server.model)
    server.resume()
    assert distance(server, server.scores) < 1


def lora(server, seed, targets, layers=(0, 1)):
    """It changes each layer's output by about half of its size."""
    shapes = {
        name.removeprefix("model.layers.0.").removesuffix(".weight"): weight.shape
        for name, weight in load_file(Path(server.model, "model.safetensors")).items()
        if name.startswith("model.layers.0.") and name.split(".")[-2] in targets
    }
    return {name: one * 0.6 for name, one in random_lora(seed, shapes, layers, RANK).items()}


def merged(server, tensors, folder):
    shutil.copytree(server.model, folder)
    weights = load_file(Path(server.model, "model.safetensors"))
    for key in (key for key in tensors if "lora_B" in key):
        name = key.removeprefix("base_model.model.").replace("lora_B.", "")
        product = tensors[key] @ tensors[key.replace("lora_B", "lora_A")]
        weights[name] = weights[name].float() + product
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def load_when_idle(server, folder):
    """A pipeline stage still lists a request just after its answer, which fails SGLang's update."""
    server.request("/flush_cache?timeout=60", {})
    server.load_weights(folder)


def test_every_request_gets_the_pushed_adapter(server, client, with_lora, tmp_path):
    assert client.traits.max_adapter_rank == 16
    assert client.traits.adapter_targets == set(ADAPTED)
    adapters = {
        "whole": lora(server, 1, ADAPTED),
        "parts": lora(server, 2, ["k_proj", "up_proj"], layers=[1]),
    }
    served = {}
    for name, tensors in adapters.items():
        scores(server)  # It leaves a prefix that the new adapter makes stale.
        push(client, write_adapter(tmp_path / name, tensors))
        served[name] = scores(server)
        fall_asleep(server)
        assert distance(server, served[name]) < 1 and distance(server, server.scores) > 2

    with pytest.raises(EngineError, match=r"no LoRA layer for .*o_proj"):
        push(client, write_adapter(tmp_path / "unserved", lora(server, 3, ["o_proj"])))
    narrow = {key: one[:, :32].contiguous() for key, one in lora(server, 3, ["down_proj"]).items()}
    with pytest.raises(EngineError, match="set_adapter failed"):
        push(client, write_adapter(tmp_path / "narrow", narrow))
    load_when_idle(server, server.model)
    assert distance(server, served["parts"]) < 1

    push(client, None)
    assert distance(server, server.scores) < 1
    for name, tensors in adapters.items():
        load_when_idle(server, merged(server, tensors, tmp_path / f"merged-{name}"))
        assert distance(server, served[name]) < 1
    load_when_idle(server, server.model)


def test_clients_that_ask_at_once_get_their_own_answers(server, client, with_lora, threads):
    names = [f"model.layers.{layer}.input_layernorm.weight" for layer in (0, 1)] * 3
    weights = load_file(Path(server.model, "model.safetensors"))

    def names_in_answer(name):
        tensors = {name: ["bfloat16", list(weights[name].shape)]}
        answers = client.ask_ranks({"kind": "digests", "tensors": tensors})
        assert len(answers) == client.traits.ranks
        return {known for answer in answers for known in answer}

    assert list(threads.map(names_in_answer, names)) == [{name} for name in names]
    assert not any(report["answers"] for report in client.reports())


def trainers_model(server, device):
    """The server's model with an adapter. On the meta device, it has no weights."""
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    options = {"dtype": torch.bfloat16 if server.on_gpu else torch.float32}
    options["attn_implementation"] = "eager"
    if device == "meta":
        config = transformers.AutoConfig.from_pretrained(server.model)
        with torch.device("meta"):
            base = transformers.AutoModelForCausalLM.from_config(config, **options)
    else:
        base = transformers.AutoModelForCausalLM.from_pretrained(server.model, **options).to(device)
    return peft.get_peft_model(base, peft.LoraConfig(r=RANK, target_modules=list(ADAPTED)))


def take_steps(server, rollout, model, released):
    """After each, the engine's log-probabilities have to be the trainer's."""
    tokens = torch.tensor([[*PROMPT, 7, 7]]).cuda()
    optimizer = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], lr=1)
    for _ in range(2):
        before = scores(server)
        with rollout.step(model):
            assert paused_tags(server) == released
            model(tokens, labels=tokens).loss.backward()
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.grad.sign_().mul_(model.config.initializer_range)
            optimizer.step()
            optimizer.zero_grad()
            logits = model(tokens).logits.detach().cpu()[0, -3:, 40:72].float()
        expected = logits - logits.mean(dim=1, keepdim=True)
        assert distance(server, expected) < 1 and distance(server, before) > 2
        assert rollout.last_step["push"].bytes <= 4 * model.get_nb_trainable_parameters()[0]


@pytest.fixture
def rollout(server, client, with_lora):
    with host_kernels():
        yield Rollout(server.url, admin_api_key=server.api_key, timeout=120)
    gc.collect()
    push(client, None)
    assert distance(server, server.scores) < 1


def test_a_step_sends_only_the_adapter(server, rollout):
    take_steps(server, rollout, trainers_model(server, "cuda"), released=set(TAGS))


def test_a_trainer_shares_the_weights_which_are_then_neither_released_nor_written(server, rollout):
    model = trainers_model(server, "meta")
    server.post("/release_memory_occupation", tags=["kv_cache"])  # It then stays as it is.
    try:
        if server.layout == "tensor_ranks":
            with pytest.raises(MemorySaverError, match="sharded"):
                rollout.share_weights(model)
            return
        rollout.share_weights(model)
    finally:
        server.resume()
    take_steps(server, rollout, model, released={"kv_cache", "cuda_graph"})
    served = scores(server)
    calls = [lambda: server.load_weights(server.model), server.change_weights, server.release]
    if not IS_OLD:
        calls.append(lambda: server.post("/begin_weight_update"))
    for call in [] if server.layout == "replicas" else calls:  # The other replica would obey.
        with pytest.raises(Refused, match="a trainer shares them"):
            call()
    until(lambda: Depth.NO_CACHE in figures(server, "depth"))
    assert distance(server, served) < 1

    del model
    gc.collect()
    fall_asleep(server)
    server.release()
    server.resume()


@pytest.mark.parametrize(
    "on_gpu",
    [
        pytest.param(False, id="cpu-default", marks=[pytest.mark.fake, pytest.mark.slow]),
        pytest.param(True, id="gpu-default", marks=ON_GPU),
    ],
)
def test_with_its_default_memory_it_wakes_and_later_ends_without_its_context(on_gpu, tmp_path):
    args = {"mem_fraction_static": None} | ({"max_total_tokens": None} if on_gpu else {})
    with started(on_gpu, tmp_path, ARGS | args, VARIABLES) as server:
        server.deepest = Depth.NO_CONTEXT
        fall_asleep(server)
        assert len(generate(server)["output_ids"]) == 3
        fall_asleep(server)
        processes = server.processes()
        server.process.terminate()
        _, alive = psutil.wait_procs(processes, timeout=60)
        assert [one for one in alive if one.status() != psutil.STATUS_ZOMBIE] == []
        assert "Traceback" not in server.log()
