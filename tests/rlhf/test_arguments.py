"""URLs, keys and options, typed as people type them."""

import socket

import pytest
import torch

from tests.rlhf.doubles import Engine, SGLang
from tms_integrations._engines.client.http import Server
from tms_integrations.rlhf import Rollout, RolloutError


@pytest.mark.parametrize(
    "form",
    ["127.0.0.1:{}", "http://127.0.0.1:{}/", " http://localhost:{}/v1\n", "localhost:{}/v1/"],
)
def test_forms_of_a_url(engine, form, monkeypatch):
    monkeypatch.setenv("http_proxy", "not a proxy")
    rollout = Rollout(form.format(engine.url.rpartition(":")[2]))
    rollout.release_memory_occupation()
    assert "weights" in engine.released


@pytest.mark.parametrize("url", ["", "ftp://localhost", "localhost:port", "http://:80", "a:1?b"])
def test_what_is_no_url(url):
    with pytest.raises(ValueError, match="not a server's URL"):
        Rollout(url)


def test_an_address_that_cannot_be_bound_is_another_hosts(monkeypatch):
    server = Server("127.0.0.1:1", api_key=None, admin_api_key=None, timeout=1)
    assert server.is_local()

    def refuse(self, address):
        raise OSError("Cannot assign requested address")

    monkeypatch.setattr(socket.socket, "bind", refuse)
    assert not server.is_local()


def test_the_key_is_sent_and_never_shown(kind, serve):
    engine = serve(kind({}), key="sesame")
    with pytest.raises(RolloutError, match=r"401: Unauthorized \(check api_key") as caught:
        Rollout(engine.url, api_key="barley")
    assert "barley" not in str(caught.value)
    for arguments in ({"api_key": "bar\nley"}, {"engines": "http://me:barley@localhost"}):
        with pytest.raises(ValueError, match="api_key") as caught:
            Rollout(**{"engines": engine.url, **arguments})
        assert "ley" not in str(caught.value)
    Rollout(engine.url, api_key="sesame\n").release_memory_occupation()
    assert "weights" in engine.released


def test_each_server_that_cannot_be_used_is_named(serve):
    good, gone, bare = serve(SGLang({})), serve(SGLang({})), serve(Engine({}))
    gone.close()
    with pytest.raises(RolloutError) as caught:
        Rollout([good.url, gone.url, bare.url])
    assert list(caught.value.failures) == [1, 2]
    assert f"{gone.url}/model_info cannot be reached" in str(caught.value)
    assert "VLLM_SERVER_DEV_MODE=1" in str(caught.value)


@pytest.mark.parametrize(
    "option",
    [
        {"timeout": 0},
        {"timeout": float("nan")},
        {"timeout": None},
        {"in_flight": "kill"},
        {"strict": "no"},
        {"bucket_size": 512},
        {"bucket_size": "large"},
        {"dtype": torch.int8},
        {"transport": "rdma"},
        {"transport": "disk"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Rollout(None, **option)


def test_bad_engines(engine):
    with pytest.raises(TypeError, match=r"sgl\.Engine.*not Linear"):
        Rollout(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="pass None"):
        Rollout([])
    with pytest.raises(ValueError, match="twice"):
        Rollout([engine.url, engine.url + "/v1"])


def test_bad_arguments_of_a_call_change_nothing(engine):
    rollout = Rollout(engine.url)
    engine.calls.clear()
    with pytest.raises(ValueError, match=r"'weights', 'kv_cache', 'cuda_graph', not 'kv'"):
        rollout.release_memory_occupation(["weights", "kv"])
    with pytest.raises(ValueError, match="pass None"):
        rollout.resume_memory_occupation([])
    with pytest.raises(TypeError, match="not int"), rollout.step(3):
        pass
    for prompts in (["hello"], [1, 2]):
        with pytest.raises(TypeError, match="token ids"):
            rollout.generate(prompts, max_new_tokens=1)
    with pytest.raises(ValueError, match="no token"):
        rollout.generate([[]], max_new_tokens=1)
    with pytest.raises(ValueError, match="n is at least 1"):
        rollout.generate([[1]], max_new_tokens=1, n=0)
    with pytest.raises(TypeError, match="max_new_tokens is a whole number"):
        rollout.generate([[1]], max_new_tokens=2.5)
    assert rollout.generate([], max_new_tokens=1) == []
    assert engine.calls == []


def test_importing_loads_no_engine_and_no_ray(run_python):
    run_python("""
        import sys, torch, tms_integrations.rlhf
        assert not {"sglang", "vllm", "ray", "safetensors"} & set(sys.modules)
        assert not torch.cuda.is_initialized()
    """)
