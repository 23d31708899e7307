"""Each engine's real server in a subprocess, behind the same few verbs."""

import contextlib
import http.client
import importlib
import json
import os
import secrets
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path
from types import MappingProxyType
from urllib.parse import urlencode

import psutil

from tests.engines import launch
from tms_integrations._engines.client import http as client_http

ROOT = Path(__file__).resolve().parents[2]
PROMPTS = [list(range(50, 70)), list(range(9000, 9011))]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.05)


class Refused(Exception):
    def __init__(self, status, text):
        super().__init__(f"{status}: {text}")
        self.status = status


class Server:
    """Starts at once, so that several can start together: call `wait` before anything else.

    In `args`, None leaves a default argument out.
    """

    api_key = None

    def __init__(self, model, folder, args=None, env=None, python=sys.executable):
        self.model = model
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._http = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        command, defaults, variables = self._launch(python)
        options = {**defaults, "host": "127.0.0.1", "port": port, **(args or {})}
        for name, value in options.items():
            if value is not None:
                command += ["--" + name.replace("_", "-"), *_words(value)]
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        variables = {**os.environ, **variables, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
        with (self._folder / "server.log").open("w") as log:
            self.process = subprocess.Popen(
                command,
                env=variables | (env or {}),
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def wait(self, seconds=600):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError, Refused):
                self.request("/health")
                return self
            time.sleep(0.25)
        raise RuntimeError(f"the server did not start:\n{self.log()[-8000:]}")

    def log(self):
        return (self._folder / "server.log").read_text(errors="replace")

    def processes(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def gpu_bytes(self):
        """What the driver charges to this server's processes."""
        import pynvml

        pynvml.nvmlInit()
        ours = {process.pid for process in self.processes()}
        devices = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return sum(
            user.usedGpuMemory or 0
            for device in devices
            for user in pynvml.nvmlDeviceGetComputeRunningProcesses(device)
            if user.pid in ours
        )

    def close(self):
        if self.process.poll() is None:
            for process in self.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()

    def request(self, route, body=None):
        """GET, or POST if there is a body. Returns the reply's text."""
        content = None if body is None else json.dumps(body).encode()
        try:
            with self._http.open(
                urllib.request.Request(self.url + route, content, self._headers()), timeout=180
            ) as reply:
                return reply.read().decode()
        except urllib.error.HTTPError as error:
            raise Refused(error.code, error.read().decode()) from None

    def begin(self, route, body):
        """POST, and return the connection without waiting for the reply."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=180)
        connection.request("POST", route, json.dumps(body), self._headers())
        return connection

    def _headers(self):
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return {"Content-Type": "application/json"} | key

    def client(self):
        """The client that `Rollout` would use. Its `traits` are what `describe` returned."""
        module = importlib.import_module(f"tms_integrations.{self.engine}.client")
        keys = {"api_key": None, "admin_api_key": self.api_key}
        client = module.for_server(client_http.Server(self.url, **keys, timeout=180))
        client.traits = client.describe()
        return client

    def post(self, route, **body):
        return json.loads(self.request(route, body) or "null")

    def generate(self):
        """Greedy tokens, one prompt at a time so that batching cannot change the rounding."""
        return [self.complete(prompt, 16) for prompt in PROMPTS]


class SGLangServer(Server):
    engine = "sglang"
    graph_tag = "cuda_graph"

    def _launch(self, python):
        self.api_key = secrets.token_hex(16)
        variables = launch.sglang_environment(self._folder, python)
        command = [python, "-m", "sglang.launch_server", "--model-path", self.model]
        return command, launch.SGLANG_ARGS, variables | {"SGLANG_ADMIN_API_KEY": self.api_key}

    def complete(self, prompt, count):
        greedy = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        return self.post("/generate", input_ids=prompt, sampling_params=greedy)["output_ids"]

    def release(self, keep_parameters=True):
        tags = None if keep_parameters else ["weights", "kv_cache", "cuda_graph"]
        self.post("/release_memory_occupation", tags=tags and [*tags, "discard_parameters"])

    def resume(self, tags=None):
        self.post("/resume_memory_occupation", tags=tags)

    def load_weights(self, folder):
        reply = self.post("/update_weights_from_disk", model_path=folder)
        assert reply["success"], reply

    def change_weights(self):
        self.post("/weights_checker", action="reset_tensors")

    def draft_checksum(self):
        return self.post("/weights_checker", action="checksum", selector="draft")["ranks"]

    def stats(self):
        return json.loads(self.request("/server_info"))["internal_states"][0]["memory_saver"]


class VllmServer(Server):
    engine = "vllm"
    graph_tag = "cudagraph"
    module = "vllm.entrypoints.cli.main"

    def _launch(self, python):
        command = [python, "-m", self.module, "serve", self.model]
        return command, launch.VLLM_ARGS, launch.vllm_environment() | {"VLLM_SERVER_DEV_MODE": "1"}

    def complete(self, prompt, count, **more):
        greedy = {"temperature": 0, "max_tokens": count, "ignore_eos": True} | more
        reply = self.post("/v1/completions", prompt=prompt, return_token_ids=True, **greedy)
        return reply["choices"][0]["token_ids"]

    def release(self, keep_parameters=True):
        self.post(f"/sleep?level={1 if keep_parameters else 2}")

    def resume(self, tags=None):
        self.post("/wake_up?" + urlencode({"tags": tags or []}, doseq=True))

    def rpc(self, method, **kwargs):
        return self.post("/collective_rpc", method=method, kwargs=kwargs)["results"][0]

    def load_weights(self, folder):
        self.rpc("reload_weights", weights_path=folder)

    def change_weights(self):
        self.rpc("negate_weights")

    def draft_checksum(self):
        return self.rpc("draft_checksum")

    def stats(self):
        return self.rpc("memory_saver_stats")


class VllmWithoutKernels(VllmServer):
    """For a test that runs over the fake driver. Its `env` has to name a FAKE_GPUS_FOLDER."""

    module = "tests.engines.vllm_without_kernels"
    # For `write_llama`: a model whose checksum is quick, and whose heads vLLM accepts.
    SHAPE = MappingProxyType(
        {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
        | {"num_attention_heads": 2, "num_key_value_heads": 2}
    )

    def _launch(self, python):
        command, args, variables = super()._launch(python)
        args = args | dict.fromkeys(["compilation_config", "worker_extension_cls"])
        args |= {"enforce_eager": True, "attention_backend": "TRITON_ATTN", "max_model_len": 64}
        return command, args | {"num_gpu_blocks_override": 1024}, variables


def _words(value):
    if value is True:
        return []
    if isinstance(value, list):
        return [str(item) for item in value]
    return [json.dumps(value) if isinstance(value, dict) else str(value)]
