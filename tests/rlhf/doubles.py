"""Stand-ins for both engines that keep their rules, and record where a real one would break.

test_real_sglang.py and test_real_vllm.py check the same calls against the engines' own code.
"""

import base64
import io
import json
import logging
import pickle
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import torch
from safetensors.torch import load_file
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from tms_integrations._engines.client.protocol import PROBE
from tms_integrations._engines.plugin.weights import WeightState
from tms_integrations.sglang._commands import decode, encode_reports

ALL = {"weights", "kv_cache", "cuda_graph"}


class _Unpickler(pickle.Unpickler):
    """SGLang puts its own number for the GPU in place of the UUID."""

    def find_class(self, module, name):
        if name == "rebuild_cuda_tensor":
            return lambda *args: rebuild_cuda_tensor(*args[:6], 0, *args[7:])
        return super().find_class(module, name)


class Refusal(Exception):
    def __init__(self, reason, status=400):
        super().__init__(reason)
        self.status = status


class _Models(torch.nn.Module):
    """What the plugin's `WeightState` sees of a double. It has no parameter to put markers in."""

    def __init__(self, engine):
        super().__init__()
        self.load_weights = engine.load_weights

    def target(self):
        return self

    def replaceable(self):
        return {}


class Engine:
    """What the two have in common. A weight of None is undefined.

    One that is made without weights takes every name. With `plugin`, ours follows its pushes.
    """

    def __init__(self, weights, ranks=1, plugin=True):
        self.plugin = plugin
        self.state, self.label = WeightState(_Models(self), logging.getLogger(__name__)), "default"
        self.finish_reason = "length"
        self.weights = {name: tensor.detach().cpu().clone() for name, tensor in weights.items()}
        self.shapes = {name: tensor.shape for name, tensor in weights.items()}
        self.ranks = ranks
        self.released = set()
        self.admitting = True
        self.in_session = False
        self.stale_cache = False
        self.backups = 0
        self.calls = []
        self.buckets = []  # the address and size of each one's buffer
        self.broken = []  # what would have killed a real engine, or made it give wrong answers
        self.before, self.after = {}, {}  # route: a function to call
        self.holds_last_tensor = False  # as a loader does that waits for a tensor's partner
        self._held = None

    def handle(self, route, query, body):
        self.calls.append(route)
        self.before.get(route, lambda: None)()
        reply = getattr(self, route.replace("/", "_"))(**query, **body)
        if self.admitting:
            report = self.weights_report()
            if self.released or self.stale_cache or report["undefined"] or report["half_updated"]:
                self.broken.append(f"admits requests after {route}")
        self.after.get(route, lambda: None)()
        return reply

    def fail(self, route, on_call=1, *, when="before"):
        """Refuse one later call. With when="after", it has taken effect all the same."""
        turns = iter(range(1, 10**6))

        def hook():
            if next(turns) == on_call:
                raise Refusal(f"{route} met a gremlin")

        getattr(self, when)[route] = hook

    def drop_weights(self):
        self.weights = dict.fromkeys(self.weights)

    def load(self, pairs):
        if "weights" in self.released:
            self.broken.append("wrote to released weights")
        self.stale_cache = "kv_cache" not in self.released
        self.let_go()
        self.state.models.load_weights(pairs)
        if self.holds_last_tensor:
            self._held = pairs[-1]

    def load_weights(self, pairs):
        for name, tensor in pairs:
            if self.shapes and name not in self.shapes:
                self.unknown(name)
                continue
            if tensor.shape != self.shapes.get(name, tensor.shape):
                raise Refusal(f"size mismatch for {name}")
            self.weights[name] = tensor.to("cpu", copy=True)

    def unknown(self, name):
        pass

    def command(self, name, version=None):
        if name == "commit_push":
            self.state.commit_push(version)
        elif name in ("begin_push", "abandon_push"):
            self.end_session()
            self.state.abandon_push()
        if name == "begin_push":
            self.state.begin_push()

    def end_session(self):
        self.in_session = False
        self.let_go()
        if self.state.in_push:
            self.state.update_finished()

    def weights_report(self):
        report = self.state.report()
        undefined = [name for name, tensor in self.weights.items() if tensor is None]
        return report | {
            "undefined": undefined,
            "base_id": None if undefined or self.in_session else report["base_id"],
            "half_updated": self.in_session or report["half_updated"],
        }

    def update_weight_version(self, new_version, abort_all_requests=False):
        self.label = new_version
        return {"success": True}

    def load_bucket(self, pairs):
        if not self.in_session:
            raise Refusal("no session is open")
        storage = pairs[0][1].untyped_storage()
        self.buckets.append((storage.data_ptr(), storage.nbytes()))
        self.load(pairs)

    def let_go(self):
        if self._held:
            name, tensor = self._held
            self.weights[name], self._held = tensor.to("cpu", copy=True), None

    def load_folder(self, folder):
        files = sorted(Path(folder).glob("*.safetensors"))
        self.shards = len(files)
        self.load([pair for file in files for pair in load_file(file).items()])
        self.end_session()

    def complete(self, prompts, count, **sampling):
        """Token ids and log-probabilities for each prompt."""
        if not self.admitting:
            self.broken.append("got a request while paused")
        self.sampling = sampling
        return [
            ([prompt[-1] + i for i in range(1, count + 1)], [-0.5] * count) for prompt in prompts
        ]


class SGLang(Engine):
    load_route, begin_route = "update_weights_from_tensor", "begin_weight_update"
    end_route, reload_route = "end_weight_update", "update_weights_from_disk"
    release_route, resume_route = "release_memory_occupation", "resume_memory_occupation"
    drain_route, generate_route = "pause_generation", "generate"

    def __init__(self, weights, ranks=1, backup=True, plugin=True, **info):
        super().__init__(weights, ranks, plugin)
        self.backup, self.info = backup, info
        self.gpus, self.command_failure = ["uuid-0"] * ranks, None

    def model_info(self):
        return {"model_path": "model"}

    def ready(self):
        if not self.admitting:
            self.after.get("ready", lambda: None)()
            raise Refusal("", 503)

    def set_internal_state(self, server_args):
        name, arguments = decode(server_args)
        self.command_failure = None
        if name == "try_bucket":
            try:
                for (probe,) in self.opened(arguments["payloads"]):
                    assert bytes(probe[1].tolist()) == PROBE, "wrong bytes"
            except Exception as error:
                self.command_failure = repr(error)
        elif name == "join":
            self.command_failure = "a double has no NCCL"
        else:
            self.command(name, **arguments)
        return [not self.command_failure]

    def server_info(self):
        tags = {
            tag: {"state": "paused" if tag in self.released else "active", "size_bytes": 1000}
            for tag in ALL
        }
        shared = {"tags": tags, "weights": self.weights_report(), "dp_rank": 0}
        reports = [
            shared
            | {"worker": f"dp0-rank{rank}", "rank": rank, "gpu": gpu}
            | {"command_failure": self.command_failure}
            for rank, gpu in enumerate(self.gpus)
        ]
        return {
            "enable_memory_saver": True,
            "enable_weights_cpu_backup": self.backup,
            "tp_size": self.ranks,
            "pp_size": 1,
            "dp_size": 1,
            "internal_states": [{"memory_saver": {"ranks": reports}} if self.plugin else {}],
            **self.info,
        }

    def flush_cache(self, timeout):
        self.stale_cache = False
        return "Cache flushed."

    def pause_generation(self, mode):
        self.admitting = False
        return {"status": "ok"}

    def continue_generation(self):
        self.admitting = True
        return {"status": "ok"}

    def release_memory_occupation(self, tags):
        if "weights" in set(tags) - self.released:
            if self.backup and not (self.plugin and "discard_parameters" in tags):
                self.backups += 1
            else:
                self.drop_weights()
        self.released |= ALL.intersection(tags)
        self.stale_cache &= "kv_cache" not in tags

    def resume_memory_occupation(self, tags):
        self.released -= set(tags)

    def begin_weight_update(self, selector="all"):
        self.spare_the_draft(selector)
        if self.in_session:
            raise Refusal("a weight-update session is already open")
        self.in_session = True
        return {"success": True}

    def spare_the_draft(self, selector):
        if selector != "target":
            self.broken.append("loaded the target's tensors into the draft")

    def update_weights_from_tensor(
        self, serialized_named_tensors, load_format, flush_cache, selector="all"
    ):
        self.spare_the_draft(selector)
        for pairs in self.opened(serialized_named_tensors):
            self.load_bucket(pairs)
        return {"success": True}

    def opened(self, payloads):
        """Each rank's names and tensors."""
        assert len(payloads) == self.ranks
        for payload in payloads:
            bucket = _Unpickler(io.BytesIO(base64.b64decode(payload))).load()
            flat = bucket["flattened_tensor"]
            yield [
                (meta.name, flat[meta.start_idx : meta.end_idx].view(meta.dtype).view(meta.shape))
                for meta in bucket["metadata"]
            ]

    def end_weight_update(self):
        if not self.in_session:
            raise Refusal("no weight-update session is open")
        self.end_session()
        return self.last_reply()

    def last_reply(self):
        reports = encode_reports([self.weights_report()] * self.ranks)
        return {"success": True, "message": reports if self.state.report()["push"] else "Success"}

    def update_weights_from_disk(self, model_path, load_format):
        self.load_folder(model_path)
        self.stale_cache = False
        return self.last_reply()

    def generate(self, input_ids, sampling_params, return_logprob):
        count = sampling_params.pop("max_new_tokens")
        return [
            {
                "meta_info": {
                    "finish_reason": {"type": self.finish_reason},
                    "weight_version": self.label,
                    "output_token_logprobs": list(zip(logprobs, tokens, strict=True)),
                }
            }
            for tokens, logprobs in self.complete(input_ids, count, **sampling_params)
        ]


class Vllm(Engine):
    load_route, begin_route = "update_weights", "start_weight_update"
    end_route, reload_route = "finish_weight_update", "reload_weights"
    release_route, resume_route = "sleep", "wake_up"
    drain_route, generate_route = "pause", "v1/completions"
    release = "0.35.0"

    def __init__(
        self, weights, ranks=1, sleep_mode=True, backend="ipc", insecure=True, plugin=True
    ):
        super().__init__(weights, ranks, plugin)
        self.sleep_mode, self.backend, self.insecure = sleep_mode, backend, insecure
        self.gpus = ["uuid-0"] * ranks

    def handle(self, route, query, body):
        """A call to the workers counts under its method's name."""
        if route == "collective_rpc":
            route, body = body["method"], body["kwargs"]
            route = {"__dir__": "list_methods", "__getattr__": "read_attribute"}.get(route, route)
            if route.startswith("memory_saver") and not self.plugin:
                self.refuse(f"the workers have no {route}")
            results = [super().handle(route, query, body)] * self.ranks
            if route == "memory_saver_command":
                results = [results[0] | {"index": i, "gpu": gpu} for i, gpu in enumerate(self.gpus)]
            return {"results": results}
        return super().handle(route, query, body)

    def refuse(self, reason):
        """vLLM's executor reads only the first of its workers' failures."""
        if self.ranks > 1 and not self.plugin:
            self.broken.append(f"left replies unread: {reason}")
        raise Refusal(reason, 500)

    def unknown(self, name):
        self.refuse(f"There is no module or parameter named {name!r}")

    def list_methods(self):
        return ["memory_saver_command"] * self.plugin

    def read_attribute(self, attr):
        return str({"_weight_update_active": self.in_session}[attr])

    def memory_saver_command(self, name, version=None, update_info=None):
        if name == "try_bucket":
            for ((_, tensor),) in self.opened(update_info):
                if bytes(tensor.cpu().view(torch.uint8).tolist()) != PROBE:
                    raise Refusal("the memory does not hold what the trainer wrote", 500)
        else:
            self.command(name, version)
        report = {"released": sorted(self.released), "weights": self.weights_report()}
        return report | {"size_bytes": 1 << 20}

    def opened(self, update_info):
        """Each worker's names and tensors."""
        infos = update_info if isinstance(update_info, list) else [update_info]
        for gpu, info in zip(self.gpus, infos, strict=True):
            handles = pickle.loads(base64.b64decode(info["ipc_handles_pickled"]))
            assert not self.plugin or all(list(each) == [gpu] for each in handles)
            tensors = [rebuild_cuda_tensor(*next(iter(each.values()))) for each in handles]
            yield list(zip(info["names"], tensors, strict=True))

    def version(self):
        return {"version": self.release}

    def is_sleeping(self):
        return {"is_sleeping": not self.admitting}

    def get_world_size(self):
        return {"world_size": self.ranks}

    def server_info(self, config_format):
        config = {
            "model_config": {"enable_sleep_mode": self.sleep_mode},
            "weight_transfer_config": self.backend and {"backend": self.backend},
            "load_config": {"load_format": "auto"},
            "parallel_config": {
                "data_parallel_size": 1,
                "data_parallel_external_lb": False,
                "data_parallel_hybrid_lb": False,
            },
        }
        env = {"VLLM_ALLOW_INSECURE_SERIALIZATION": self.insecure}
        return {"vllm_config": config, "vllm_env": env}

    def pause(self, mode):
        self.admitting, self.pause_mode = False, mode
        return {"status": "paused"}

    def sleep(self, level):
        self.admitting = False
        if int(level) and "weights" not in self.released:
            self.released, self.stale_cache = {"weights", "kv_cache"}, False
            if int(level) == 2:
                self.drop_weights()
            else:
                self.backups += 1
        return {"status": "sleeping"}

    def release_kv_cache_memory(self):
        if self.admitting or self.released:
            raise Refusal("requires a completed pause, and all memory to be resident")
        self.released, self.stale_cache = {"kv_cache"}, False
        return {"status": "kv_cache_released"}

    def wake_up(self, tags=None):
        self.released -= {tags} if tags else ALL
        self.admitting = not self.released
        return {"status": "awake" if self.admitting else "sleeping"}

    def init_weight_transfer_engine(self, init_info):
        assert init_info == {}
        return {"message": ""}

    def start_weight_update(self):
        if self.in_session:
            self.refuse("a weight update is already active")
        self.in_session = True
        return {"message": ""}

    def update_weights(self, update_info):
        try:
            for pairs in self.opened(update_info):
                self.load_bucket(pairs)
        except Refusal:
            self.in_session = False
            raise
        return {"message": ""}

    def finish_weight_update(self):
        if not self.in_session:
            self.refuse("called without a matching start_weight_update")
        self.end_session()
        return {"message": ""}

    def collective_rpc(self):
        """See `handle`."""

    def reload_weights(self, weights_path):
        self.load_folder(weights_path)

    def reset_encoder_cache(self):
        pass

    def reset_prefix_cache(self, reset_external):
        self.stale_cache = False
        return {"success": True}

    def v1_completions(
        self, prompt, max_tokens, logprobs, return_token_ids, return_weight_versions, n, **sampling
    ):
        prompt = [each for each in prompt for _ in range(n)]
        choices = [
            {
                "index": index,
                "finish_reason": self.finish_reason,
                "weight_versions": [{"version": self.label, "start": 0, "end": len(tokens)}],
                "token_ids": tokens,
                "logprobs": {"token_logprobs": logprobs},
            }
            for index, (tokens, logprobs) in enumerate(
                self.complete(prompt, max_tokens, **sampling)
            )
        ]
        return {"choices": choices[::-1]}


class Server(ThreadingHTTPServer):
    """Serves a double on loopback."""

    def __init__(self, engine, key=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.engine, self.key = engine, key
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        url = urlsplit(self.path)
        route, engine = url.path[1:], self.server.engine
        query = {name: value for name, (value,) in parse_qs(url.query).items()}
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            status, reply = 401, {"error": "Unauthorized"}
        elif not hasattr(engine, route.replace("/", "_")):
            status, reply = 404, {"detail": "Not Found"}
        else:
            try:
                status, reply = 200, engine.handle(route, query, body)
            except Refusal as error:
                status, reply = error.status, {"error": {"message": str(error)}}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_POST = do_GET

    def log_message(self, *args):
        pass


def make_weights(seed, count=6, shape=(16, 64)):
    """With the default shape, each tensor takes 4 KiB."""
    generator = torch.Generator().manual_seed(seed)
    return {f"layer{i}.weight": torch.randn(shape, generator=generator) for i in range(count)}


def assert_holds(engine, expected):
    assert engine.weights.keys() == expected.keys()
    for name, tensor in expected.items():
        torch.testing.assert_close(engine.weights[name], tensor.cpu(), rtol=0, atol=0)
