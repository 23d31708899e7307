"""`tms-integrations stats` against stand-ins that answer as each server does."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tms_integrations import cli

REPORTS = [{"worker": f"dp0-rank{rank}", "table": f"table {rank}", "tags": {}} for rank in (0, 1)]
SGLANG = {
    "/model_info": {"model_path": "model"},
    "/server_info": {"internal_states": [{"memory_saver": {"ranks": REPORTS}}]},
}
VLLM = {
    "/is_sleeping": {"is_sleeping": False},
    "__dir__": {"results": [["memory_saver_command"]] * 2},
    "memory_saver_stats": {"results": REPORTS},
}


@pytest.fixture
def serve():
    servers = []

    def serve(routes, key=None):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                route = json.loads(body)["method"] if body else self.path
                status = 200 if route in routes else 404
                if key and self.headers.get("Authorization") != f"Bearer {key}":
                    status = 401
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(routes.get(route)).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        servers.append(HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,)).start()
        return f"127.0.0.1:{servers[-1].server_port}"

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize("routes", [SGLANG, VLLM], ids=["SGLang", "vLLM"])
def test_every_workers_table_is_printed(serve, capsys, routes):
    assert cli.main(["stats", serve(routes, key="k"), "--api-key", "k"]) == 0
    assert capsys.readouterr().out == "Worker dp0-rank0\ntable 0\n\nWorker dp0-rank1\ntable 1\n"


def test_an_engine_that_idles_shows_its_state(serve, capsys):
    report = REPORTS[0] | {"idle": {"state": "asleep", "wakes": 3, "evictions": 2}}
    assert cli.main(["stats", serve(VLLM | {"memory_saver_stats": {"results": [report]}})]) == 0
    assert capsys.readouterr().out.endswith("table 0\nIdling: asleep; wakes: 3; evictions: 2\n")


def test_json(serve, capsys):
    assert cli.main(["stats", "--json", serve(SGLANG)]) == 0
    assert json.loads(capsys.readouterr().out)[1] == {"worker": "dp0-rank1", "tags": {}}


@pytest.mark.parametrize(
    ("routes", "key", "hint"),
    [
        (SGLANG | {"/server_info": {"internal_states": [{}]}}, None, "--enable-memory-saver"),
        (VLLM | {"__dir__": {"results": [["sleep"]]}}, None, "--enable-memory-saver"),
        ({}, None, "VLLM_SERVER_DEV_MODE=1"),
        (SGLANG, "k", "401"),
    ],
)
def test_failures_name_their_cause(serve, capsys, routes, key, hint):
    assert cli.main(["stats", serve(routes, key)]) == 1
    assert hint in capsys.readouterr().err
