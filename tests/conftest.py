"""Markers and fixtures for the whole suite."""

import functools
import importlib.util
import itertools
import logging
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests import fake_cuda, fork_server
from tests import neighbour as neighbour_module
from tests.frozen_heap import FrozenHeap

ROOT = Path(__file__).resolve().parent.parent
MARKERS = {
    "gpu": "needs a real GPU",
    "cuda": "needs a real GPU or the fake driver",
    "fake": "needs the fake driver",
    "exclusive": "fills the GPU or judges device-wide memory, so nothing else may use the GPU",
    "script": "starts another interpreter; set by the fixtures that do",
    "sglang": "needs SGLang",
    "vllm": "needs vLLM",
    "slow": "takes minutes, as a build or a whole engine does; runs only with --slow",
}
_OVER_THE_FAKE = "python -m tests.fake_cuda python -m pytest"
_serial = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes")


def pytest_configure(config):
    config.pluginmanager.register(FrozenHeap())
    os.environ["USE_HUB_KERNELS"] = "0"  # or transformers asks its hub for a CUDA model's kernels
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


@functools.cache
def _has_cuda():
    import torch

    return torch.cuda.is_available()


def _why_not(marker, config):
    if marker == "gpu" and (fake_cuda.active() or not _has_cuda()):
        return "needs a real GPU, and there is none"
    if marker == "cuda" and not _has_cuda():
        return f"needs a GPU or the fake driver ({_OVER_THE_FAKE})"
    if marker == "fake" and not fake_cuda.active():
        return f"needs the fake driver ({_OVER_THE_FAKE})"
    if marker in ("sglang", "vllm") and importlib.util.find_spec(marker) is None:
        return f"{marker} is not installed"
    if marker == "slow" and not config.getoption("--slow"):
        return "takes minutes: pass --slow"
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"run_python", "run_script", "command"} & {*item.fixturenames}:
            item.add_marker("script")
        for marker in item.iter_markers():
            if reason := _why_not(marker.name, config):
                item.add_marker(pytest.mark.skip(reason=reason))
                break


@pytest.fixture(scope="session", autouse=True)
def _private_backup_folder(tmp_path_factory):
    """Keeps disk backups out of the user's own folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMS_DISK_BACKUP_DIR", str(tmp_path_factory.mktemp("backups")))
        yield


@pytest.fixture(autouse=True)
def _no_device_fault():
    """On hardware such a fault would kill the context. The fake lives on, so ask it."""
    before = fake_cuda.driver().counter("faults") if fake_cuda.active() else None
    yield
    if before is not None:
        assert fake_cuda.driver().counter("faults") == before, "queued work met unmapped memory"


@pytest.fixture
def saver():
    from tms_integrations import torch_memory_saver

    return torch_memory_saver


@pytest.fixture
def new_tag(saver):
    """Makes tag names that no other test uses. They are resumed after the test."""
    made = []

    def make():
        made.append(f"test-{next(_serial)}")
        return made[-1]

    yield make
    for name, stats in saver.stats().items():
        if name in made and stats.state == "paused":
            saver.resume(name)


@pytest.fixture
def tag(new_tag):
    return new_tag()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def fake():
    """The fake driver's controls. Mark the test `fake`."""
    return fake_cuda.driver()


@pytest.fixture
def neighbour():
    """Another process that takes GPU memory on request. Mark the test `cuda` and `exclusive`."""
    from tests.support import free_bytes_after_reclaiming

    free_bytes_after_reclaiming()
    started = neighbour_module.start()
    yield started
    started.leave()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty backup folder for this test alone."""
    path = tmp_path / "backups"
    path.mkdir()
    monkeypatch.setenv("TMS_DISK_BACKUP_DIR", str(path))
    return path


@pytest.fixture
def warned(caplog, recwarn):
    """A function that lists the warnings so far, whether logged or issued."""
    return lambda: [
        *(record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING),
        *(str(warning.message) for warning in recwarn),
    ]


def python_environment(env=None):
    """This process's environment, with `tests` importable. A value of None unsets a variable."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    merged = {**os.environ, "PYTHONPATH": path, **(env or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


@pytest.fixture
def run_python(tmp_path):
    """Runs code as a script in a new interpreter, and returns the CompletedProcess (text).

    Fails the test with the output if the exit code is not 0, unless `check` is false. The
    interpreter has already imported torch, unless `fresh` is true.
    """

    def run(code, env=None, *, check=True, fresh=False, timeout=180):
        script = tmp_path / f"script_{next(_serial)}.py"
        script.write_text(textwrap.dedent(code))
        variables = python_environment(env)
        if fresh:
            options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
            command = [sys.executable, script]
            result = subprocess.run(command, env=variables, timeout=timeout, **options)
        else:
            result = fork_server.run(script, variables, timeout)
        if check and result.returncode:
            pytest.fail(f"exit code {result.returncode}\n{result.stdout}\n{result.stderr}", False)
        return result

    return run
