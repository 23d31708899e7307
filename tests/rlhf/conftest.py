import pytest
import torch

from tests.rlhf import doubles
from tms_integrations.rlhf._transports import buffers


def keep_buckets_on_the_cpu(monkeypatch):
    """A reader in this process finds them in torch's cache of opened storages."""

    def share(storage):
        return 0, str(storage._cdata).encode(), storage.nbytes(), 0, b"counter", 0, b"", False

    storage = torch.UntypedStorage
    monkeypatch.setattr(storage, "_share_cuda_", share)
    monkeypatch.setattr(storage, "_release_ipc_counter_cuda", lambda *args: None)
    monkeypatch.setattr(torch.cuda, "ipc_collect", lambda: None)
    monkeypatch.setattr(buffers, "default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(buffers, "wait_for_copies", lambda device: None)
    monkeypatch.setattr(buffers, "gpu_uuid", lambda device: "uuid-0")
    monkeypatch.setattr(buffers, "host_gpu_uuids", lambda: ("uuid-0", "uuid-1"))


@pytest.fixture
def cpu_ipc(monkeypatch):
    keep_buckets_on_the_cpu(monkeypatch)


@pytest.fixture
def serve():
    """Serves a double, gives it a `url`, and checks afterwards that nothing broke it."""
    servers = []

    def start(engine, key=None):
        servers.append(doubles.Server(engine, key))
        engine.url, engine.close = servers[-1].url, servers[-1].close
        return engine

    yield start
    for server in servers:
        server.close()
    assert [server.engine.broken for server in servers] == [[]] * len(servers)


@pytest.fixture(params=[doubles.SGLang, doubles.Vllm], ids=["SGLangDouble", "VllmDouble"])
def kind(request):
    return request.param


@pytest.fixture
def engine(kind, serve, cpu_ipc):
    return serve(kind(doubles.make_weights(0)))
