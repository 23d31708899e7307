"""What we ship installs into a fresh environment outside the checkout, and runs there."""

import email
import os
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.conftest import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith("LD_")}
    env.pop("PYTHONPATH", None)
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"  # for patchelf
    result = subprocess.run(
        [str(word) for word in command], cwd=cwd, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The sdist, and the wheel made from it as auditwheel leaves it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    run(sys.executable, "-m", "auditwheel", "repair", *folder.glob("*.whl"), cwd=folder)
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("wheelhouse/*.whl")
    return {"sdist": sdist, "wheel": wheel, "git": f"git+{ROOT.as_uri()}"}


def test_one_wheel_serves_every_python_and_brings_no_other_library(built):
    assert "-py3-none-manylinux" in built["wheel"].name
    names = zipfile.ZipFile(built["wheel"]).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"tms_integrations"}
    assert "tms_integrations/py.typed" in names
    assert any(name.endswith("licenses/LICENSE") for name in names)


def test_the_wheel_caps_no_version_so_it_moves_no_pin(built):
    wheel = zipfile.ZipFile(built["wheel"])
    (name,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
    needs = map(Requirement, email.message_from_bytes(wheel.read(name)).get_all("Requires-Dist"))
    always = {need.name: str(need.specifier) for need in needs if need.marker is None}
    assert always == {"torch": ">=2.11", "nvidia-ml-py": ""}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_a_fresh_environment_runs_the_demo(built, kind, tmp_path):
    python = tmp_path / "env/bin/python"
    # uv links torch's gigabytes from its cache. pip installs the package, and all that it adds.
    uv = [sys.executable, "-m", "uv"]
    run(*uv, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    torch = f"torch=={version('torch').split('+')[0]}"
    run(*uv, "pip", "install", "--python", python, "pip", torch, cwd=tmp_path)
    run(python, "-m", "pip", "install", built[kind], cwd=tmp_path)
    output = run(python.with_name("tms-integrations"), "demo", cwd=tmp_path)
    assert output.count("the same") == 2, output
    code = "import tms_integrations; print(tms_integrations.__file__)"
    assert run(python, "-c", code, cwd=tmp_path).startswith(str(tmp_path))
