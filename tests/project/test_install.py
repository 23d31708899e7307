"""What we ship installs into a fresh environment outside the checkout, and runs there."""

import email
import os
import platform
import re
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests import fake_cuda
from tests.conftest import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

# The wheel's core has a C++ runtime of its own, and torch's exception passes through the core.
BOTH_THROW = """
import os, torch
from tms_integrations import BackupError, torch_memory_saver as saver

with saver.region("a", enable_cpu_backup=True, device="cpu"):
    kept = torch.ones(1000)
    try:
        torch.empty(1 << 60, dtype=torch.uint8)
    except RuntimeError:
        print("torch")
os.environ["TMS_DISK_BACKUP_DIR"] = "/dev/null/folder"
try:
    saver.pause("a")
except BackupError:
    print("core")
"""

# The wheel's shim has no C++ runtime, and has to catch torch's exception with torch's own.
RECLAIMS = """
import torch
from tms_integrations import torch_memory_saver as saver

with saver.region("a"):
    for share in 0.6, 0.7:
        size = int(torch.cuda.mem_get_info()[1] * share)
        print(torch.empty(size, dtype=torch.uint8, device="cuda").is_cuda)
"""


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
    """What pip can install. `make dist` builds the wheel with this environment's tools."""
    folder = tmp_path_factory.mktemp("dist")
    make = ["make", "--old-file=tools", f"VENV={sys.prefix}"]
    run(*make, f"DIST={folder}", "dist", cwd=ROOT)
    (_,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*.whl")
    return {"wheel": wheel, "git": f"git+{ROOT.as_uri()}"}


def test_one_wheel_serves_every_python_and_brings_no_other_library(built):
    assert built["wheel"].name.endswith(f"-py3-none-manylinux_2_28_{platform.machine()}.whl")
    names = zipfile.ZipFile(built["wheel"]).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"tms_integrations"}
    assert "tms_integrations/py.typed" in names
    assert any(name.endswith("licenses/LICENSE") for name in names)


def test_the_wheel_needs_only_glibc_2_28_and_exports_no_cxx_runtime(built, tmp_path):
    zipfile.ZipFile(built["wheel"]).extractall(tmp_path)
    libraries = list(tmp_path.rglob("*.so"))
    assert len(libraries) == 6
    for library in libraries:
        headers = run("readelf", "--dynamic", "--version-info", library, cwd=tmp_path)
        needed = re.findall(r"Shared library: \[(\w+)", headers)
        assert set(needed) <= {"libc", "libdl", "libpthread", "libm", "ld"}
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= 28
        exported = run("nm", "--dynamic", "--defined-only", "-j", library, cwd=tmp_path).split()
        ours = ("tmsi_", "cuda", "tms_", "set_memory_margin_bytes")  # the last two are upstream's
        assert [name for name in exported if not name.startswith(ours)] == []


def test_the_wheel_caps_no_version_so_it_moves_no_pin(built):
    wheel = zipfile.ZipFile(built["wheel"])
    (name,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
    needs = map(Requirement, email.message_from_bytes(wheel.read(name)).get_all("Requires-Dist"))
    always = {need.name: str(need.specifier) for need in needs if need.marker is None}
    assert always == {"torch": ">=2.11", "nvidia-ml-py": "", "packaging": ""}


@pytest.fixture(scope="module")
def with_torch(tmp_path_factory):
    """uv links torch's gigabytes from its cache. pip installs the package, and all that it adds."""
    folder = tmp_path_factory.mktemp("env")
    uv, torch = [sys.executable, "-m", "uv"], f"torch=={version('torch').split('+')[0]}"
    run(*uv, "venv", "--python", sys.executable, folder, cwd=folder)
    run(*uv, "pip", "install", "--python", folder / "bin/python", "pip", torch, cwd=folder)
    return folder


@pytest.fixture
def python(with_torch):
    """The Python of an environment that has only pip and torch."""
    python = with_torch / "bin/python"
    yield python
    ours = ["tms-integrations", "nvidia-ml-py", "packaging"]
    run(python, "-m", "pip", "uninstall", "--yes", *ours, cwd=with_torch)


# The wheel is built from the sdist. An install from git builds with this machine's compiler.
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_a_fresh_environment_runs_the_demo(built, kind, python, tmp_path):
    run(python, "-m", "pip", "install", built[kind], cwd=tmp_path)
    output = run(python.with_name("tms-integrations"), "demo", cwd=tmp_path)
    assert output.count("the same") == 2, output
    code = "import tms_integrations; print(tms_integrations.__file__)"
    assert run(python, "-c", code, cwd=tmp_path).startswith(str(python.parents[1]))
    assert run(python, "-c", BOTH_THROW, cwd=tmp_path).split() == ["torch", "core"]
    fake = (f"{name}={value}" for name, value in fake_cuda.environment().items())
    assert run("env", *fake, python, "-c", RECLAIMS, cwd=tmp_path).split() == ["True", "True"]
