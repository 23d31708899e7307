"""The overlay's Python side, which needs no GPU."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import tms_integrations
from tests.compat import launch
from tms_integrations.compat._environment import OVERLAY

SIGNATURES = """
import inspect, json, torch_memory_saver as package

def describe(member):
    if isinstance(member, property):
        return "settable" if member.fset else "read-only"
    parameters = inspect.signature(member).parameters.values()
    return [(each.name, repr(each.default), each.kind.name) for each in parameters]

members = vars(package.TorchMemorySaver).items()
print(json.dumps({name: describe(member) for name, member in members if name[0] != "_"}))
"""


@pytest.fixture
def run(run_python):
    return lambda code, env=None: run_python(
        code, {**launch.overlay_variables(), **(env or {})}, fresh=True
    )


@pytest.fixture
def other_package(tmp_path):
    """A folder with some other torch_memory_saver in it."""
    (tmp_path / "site/torch_memory_saver").mkdir(parents=True)
    (tmp_path / "site/torch_memory_saver/__init__.py").touch()
    return {
        "PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{launch.python_environment()['PYTHONPATH']}"
    }


def test_the_saver_has_upstreams_signatures(run, run_python):
    launch.upstream_variables()
    assert json.loads(run(SIGNATURES).stdout) == json.loads(
        run_python(SIGNATURES, fresh=True).stdout
    )


def test_the_folder_shadows_nothing_else():
    names = {path.name for path in OVERLAY.iterdir()} - {"__pycache__"}
    assert names and all(name.startswith("torch_memory_saver") for name in names)


def test_upstreams_defaults_are_the_overlays_alone(run):
    run("""
        import sys
        from torch_memory_saver import torch_memory_saver as saver
        from tms_integrations import settings

        assert "torch" not in sys.modules
        assert settings.RETAIN.get() and settings.PACK.get()
        assert saver.retain_cpu_backup is False
        assert settings.RETAIN.get() and settings.PACK.get()

        from tests.support import MiB, kept_bytes, place, zeros
        from tms_integrations import torch_memory_saver as ours

        tensor = place(ours, "a", "cpu", zeros(4 * MiB))
        saver.pause("a")
        assert kept_bytes(ours.stats()["a"]) == 4 * MiB  # not packed
        saver.resume("a")
        assert kept_bytes(ours.stats()["a"]) == 0  # not retained
        saver.retain_cpu_backup = False
        ours.pause("a")
        assert ours.stats()["a"].last_move_bytes == 0 and ours.retain_cpu_backup
        """)


def test_variables_win_over_upstreams_defaults(run):
    run(
        """
        from torch_memory_saver import torch_memory_saver as saver
        from tms_integrations import settings

        assert saver.retain_cpu_backup is True and settings.PACK.get()
        """,
        {"TMS_RETAIN_CPU_BACKUP": "yes", "TMS_PACK": "1"},
    )


def test_the_api_of_0_0_6(run):
    run("""
        import os, torch, tms_integrations
        import torch_memory_saver as package

        saver = package.TorchMemorySaver()
        assert saver.enabled
        with saver.region():
            tensor = torch.empty(2**22, device="cuda" if torch.cuda.is_available() else "cpu")
        saver.pause()
        paused = tms_integrations.torch_memory_saver.stats()["default"]
        assert paused.device_bytes == 0 and paused.size_bytes >= tensor.nbytes
        package.torch_memory_saver.resume()
        assert tms_integrations.torch_memory_saver.stats()["default"].state == "active"

        with package.configure_subprocess(), package.change_env("SOME_VARIABLE", "1"):
            assert os.environ["LD_PRELOAD"] == str(package.get_binary_path())
            assert os.environ["SOME_VARIABLE"] == "1"
        assert "SOME_VARIABLE" not in os.environ and "LD_PRELOAD" not in os.environ
        """)


def test_areals_patch_of_hook_mode_works(run):
    run("""
        from torch_memory_saver import torch_memory_saver as saver

        original = type(saver).hook_mode
        original.fset(saver, "torch")
        saver._ensure_initialized()
        assert saver.hook_mode == "torch"
        original.fset(saver, "preload")
        assert original.fget(saver) == "preload"
        """)


def test_bad_input_is_named(run, tmp_path):
    (tmp_path / "file").touch()
    run(f"""
        import os, pytest
        from torch_memory_saver import torch_memory_saver as saver, utils

        def enter(**arguments):
            with saver.region(**arguments):
                pass

        os.environ["TMS_INIT_CPU_BACKUP_BACKEND"] = "shm"
        with pytest.raises(ValueError, match="TMS_INIT_CPU_BACKUP_BACKEND.*shm"):
            enter()
        del os.environ["TMS_INIT_CPU_BACKUP_BACKEND"]
        with pytest.raises(ValueError, match="hook_mode.*'gms'"):
            saver.hook_mode = "gms"
        with pytest.raises(ValueError, match="'shm'"):
            enter(enable_cpu_backup=True, cpu_backup_backend="shm")
        with pytest.raises(ValueError, match="enable_cpu_backup"):
            enter(cpu_backup_backend="mmap")
        with pytest.raises(ValueError, match="enable_disk_backup"):
            enter(enable_cpu_backup=True, enable_disk_backup=True)
        with pytest.raises(ValueError, match="empty"):
            saver.set_disk_backup_dir("")
        with pytest.raises(OSError, match="file"):
            saver.set_disk_backup_dir({str(tmp_path / "file")!r})
        with pytest.raises(RuntimeError, match="hook_mode_torch"):
            utils.get_binary_path_from_package("torch_memory_saver_hook_mode_torch")
        enter()
        """)


def test_install_serves_this_process_and_its_children(run_python, other_package):
    result = run_python(
        """
        import subprocess, sys
        from tms_integrations import compat

        compat.install()
        path = list(sys.path)
        import torch_memory_saver
        compat.install()
        assert sys.path == path
        print(torch_memory_saver.__file__, flush=True)
        subprocess.run([sys.executable, "-c", "import torch_memory_saver as t; print(t.__file__)"])
        """,
        other_package,
        fresh=True,
    )
    assert result.stdout.splitlines() == [str(OVERLAY / "torch_memory_saver/__init__.py")] * 2


def test_install_refuses_once_another_package_is_imported(run_python, other_package):
    run_python(
        """
        import os, sys, pytest, torch_memory_saver
        from tms_integrations import MemorySaverError, compat

        before = list(sys.path), dict(os.environ)
        with pytest.raises(MemorySaverError, match="already imported"):
            compat.install()
        assert (sys.path, os.environ) == before
        """,
        other_package,
        fresh=True,
    )


def test_a_worker_uses_the_copy_that_its_overlay_belongs_to(tmp_path):
    copy = tmp_path / "other-venv/tms_integrations"
    shutil.copytree(Path(tms_integrations.__file__).parent, copy)
    env = {"PYTHONPATH": f"{copy}/compat/overlay:{Path(tms_integrations.__file__).parents[1]}"}
    code = (
        "import torch_memory_saver; from tms_integrations import settings as s; print(s.__file__)"
    )
    # -S: an editable install's import hook would claim the submodules.
    assert launch.run([sys.executable, "-S", "-c", code], env).stdout == f"{copy}/settings.py\n"

    code = "import tms_integrations, torch_memory_saver"
    result = launch.run([sys.executable, "-c", code], env, check=False)
    assert "ImportError" in result.stderr and str(copy) in result.stderr
