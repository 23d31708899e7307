"""What `status()` tells the doctor, for engines that exist only as package metadata."""

import sys
from types import SimpleNamespace

import pytest
import torch

from tests.engines import check_releases
from tms_integrations import sglang, vllm
from tms_integrations._engines.plugin import patching

GROUPS = ("sglang.srt.plugins", "vllm.general_plugins", "vllm.platform_plugins")
ENGINES = {"sglang": (sglang, "1.0.1", "SGLANG_PLUGINS"), "vllm": (vllm, "0.35.0", "VLLM_PLUGINS")}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes the named distributions the only installed ones."""
    for name in ("TMS_PLUGIN", "SGLANG_PLUGINS", "VLLM_PLUGINS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")

    def install(groups=GROUPS, **versions):
        for name, version in {"tms_integrations": "1", **versions}.items():
            folder = tmp_path / f"{name}-{version}.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        points = "".join(f"[{group}]\ntms_integrations = x:y\n" for group in groups)
        (tmp_path / "tms_integrations-1.dist-info" / "entry_points.txt").write_text(points)

    def status(engine):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path)])
            return ENGINES[engine][0].status()

    install.status = status
    sglang.status()  # Loads what importlib.metadata imports late, while it can be found.
    return install


@pytest.mark.parametrize("engine", ENGINES)
def test_a_missing_engine_is_no_problem(install, engine):
    install()
    status = install.status(engine)
    assert (status.installed_version, status.takes_effect, status.remedy) == (None, False, None)


@pytest.mark.parametrize(
    ("engine", "version", "fits"),
    [
        ("sglang", "1.0.1", True),
        ("sglang", "1.0.2.dev7+g1234", True),
        ("sglang", "0.5.12.post1", True),
        ("sglang", "0.5.11", False),
        ("sglang", "1.1.0", False),
        ("vllm", "0.24.0", True),
        ("vllm", "0.35.1rc1", True),
        ("vllm", "0.3.0", False),
        ("vllm", "0.23.1", False),
        ("vllm", "0.36.0", False),
        ("vllm", "dev", False),
    ],
)
def test_the_supported_range(install, engine, version, fits):
    install(**{engine: version})
    status = install.status(engine)
    assert (status.installed_version, status.takes_effect) == (version, fits)
    assert version in status.reason
    assert (status.remedy is None) == fits


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("value", ["0", " Off ", "perhaps"])
def test_the_switch_is_named(install, monkeypatch, engine, value):
    install(**{engine: ENGINES[engine][1]})
    monkeypatch.setenv("TMS_PLUGIN", value)
    status = install.status(engine)
    assert not status.takes_effect
    assert "TMS_PLUGIN" in status.reason and "TMS_PLUGIN" in status.remedy


@pytest.mark.parametrize(
    ("engine", "listed", "allowed"),
    [
        ("sglang", "", True),
        ("sglang", "other, tms_integrations", True),
        ("sglang", "other", False),
        ("vllm", "", False),
        ("vllm", "other,tms_integrations", True),
    ],
)
def test_the_engines_own_list_of_plugins(install, monkeypatch, engine, listed, allowed):
    _, version, variable = ENGINES[engine]
    install(**{engine: version})
    monkeypatch.setenv(variable, listed)
    status = install.status(engine)
    assert status.takes_effect == allowed
    assert allowed or variable in status.remedy


def test_a_copy_without_entry_points_is_noticed(install):
    install(groups=(), sglang="1.0.1")
    assert "entry point" in install.status("sglang").reason


def test_torch_without_cuda_is_noticed(install, monkeypatch):
    install(vllm="0.35.0")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "CUDA" in install.status("vllm").reason


class Core:
    def answer(self):
        return "its own"


def test_a_patch_reaches_the_class_that_ray_has_made_for_an_actor(monkeypatch):
    ray = pytest.importorskip("ray")
    monkeypatch.setattr(Core, "answer", Core.answer)
    actor = ray.remote(type("Actor", (Core,), {})).__ray_metadata__.modified_class
    hooks = SimpleNamespace(hook=lambda original, core: f"{original(core)}, patched")
    patching.apply({f"{__name__}:Core.answer": "hook"}, hooks)
    assert actor().answer() == Core().answer() == "its own, patched"


def test_the_release_check_names_what_a_source_lacks(tmp_path):
    (tmp_path / "vllm/entrypoints").mkdir(parents=True)
    (tmp_path / "vllm/entrypoints/api.py").write_text('@router.post(\n    "/sleep"\n)\n"/pause"')
    (tmp_path / "vllm/v1/worker").mkdir(parents=True)
    (tmp_path / "vllm/v1/worker/gpu_worker.py").write_text("class Worker:\n    def sleep(self): 0")
    lacking = {name.split(":")[-1] for name in check_releases.missing("vllm", "0.24.0", tmp_path)}
    assert {"/pause", "Worker.wake_up", "Worker.shutdown"} <= lacking
    assert not {"/sleep", "Worker.sleep", "/release_kv_cache_memory"} & lacking


def test_status_imports_no_engine(run_python):
    run_python(
        """
        import sys
        from tms_integrations import sglang, vllm

        sglang.status(), vllm.status()
        assert not {"sglang", "vllm"} & set(sys.modules)
    """,
        fresh=True,
    )


def test_the_clients_import_without_torch(run_python):
    run_python(
        """
        import sys
        import tms_integrations.sglang.client, tms_integrations.vllm.client

        assert not {"torch", "sglang", "vllm"} & set(sys.modules)
    """,
        fresh=True,
    )
