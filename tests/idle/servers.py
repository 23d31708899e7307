"""Real servers that take turns at one GPU, for the scenario and the benchmark."""

import time

from tests.engines.models import SHAPES
from tests.engines.servers import SGLangServer, VllmServer
from tms_integrations._native import nvml
from tms_integrations._neighbours import read_notices

GIB = 1 << 30
TITLES = {"vllm": "vLLM", "sglang": "SGLang"}


def add_python_options(parser):
    for engine, title in TITLES.items():
        parser.add_argument(
            f"--{engine}-python", metavar="PATH", help=f"a Python with {title} and this package"
        )


def lineup(options):
    """Three engines with their Pythons. If both kinds were given, vLLM and then SGLang twice."""
    pythons = [(engine, getattr(options, f"{engine}_python")) for engine in TITLES]
    given = [(engine, python) for engine, python in pythons if python]
    return [given[0], given[-1], given[-1]] if given else []


def only_gpu():
    """The UUID and the bytes of the first GPU, on which the servers start."""
    uuid = nvml.gpu_uuids()[0]
    return uuid, nvml.gpu_memory(uuid).total


def weight_bytes(size):
    shape = SHAPES[size]
    width = shape["hidden_size"]
    layer = width * (2 * width + 2 * _kv_width(shape) + 3 * shape["intermediate_size"])
    embeddings = width * shape["vocab_size"] * (1 if shape.get("tie_word_embeddings") else 2)
    return 2 * (shape["num_hidden_layers"] * layer + embeddings)


def _kv_width(shape):
    return shape["hidden_size"] // shape["num_attention_heads"] * shape["num_key_value_heads"]


def start(engine, python, model, size, folder, cache_bytes, env, **args):
    """A server with a KV cache of this size. It has yet to be waited for."""
    if size != "tiny":
        args["load_format"] = "dummy"
    kind = SGLangServer if engine == "sglang" else VllmServer
    return kind(model, folder, args | cache_arguments(engine, size, cache_bytes), env, python)


def cache_arguments(engine, size, cache_bytes):
    if engine == "sglang":
        token_bytes = 2 * 2 * SHAPES[size]["num_hidden_layers"] * _kv_width(SHAPES[size])
        return {"max_total_tokens": cache_bytes // token_bytes}
    share = (weight_bytes(size) + cache_bytes + GIB) / only_gpu()[1]
    return {"kv_cache_memory_bytes": cache_bytes, "gpu_memory_utilization": round(share, 3)}


def notice_of(server):
    """What its neighbours know of a server that idles, or None before it has joined them."""
    pids = {process.pid for process in server.processes()}
    ours = (notice for notice in read_notices() if notice.pid in pids)
    return next((notice for notice in ours if notice.ranks or notice.state == "starting"), None)


def wait_for_state(server, state, seconds):
    deadline = time.monotonic() + seconds
    while (notice := notice_of(server)) is None or notice.state != state:
        if server.process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"the server did not reach {state!r}:\n{server.log()[-8000:]}")
        time.sleep(0.05)
