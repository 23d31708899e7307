"""The same programs pass on torch_memory_saver 0.0.10 and on the overlay."""

import sys

import pytest

from tests.compat import launch
from tests.compat.launch import WHOLE_PROCESS

pytestmark = pytest.mark.cuda


@pytest.fixture(params=["upstream", "overlay"])
def run_script(request):
    def run(name, *arguments, env=None, preload=True):
        command = [sys.executable, "-m", f"tests.compat.scripts.{name}", *arguments]
        if request.param == "overlay":
            launch.run([*launch.COMMAND, "run", *["--preload"] * preload, "--", *command], env)
        else:
            variables = launch.upstream_variables()
            if not preload:
                del variables["LD_PRELOAD"]
            launch.run(command, {**variables, **(env or {})})

    return run


@pytest.mark.parametrize("hook_mode", ["preload", "torch"])
def test_tags(run_script, hook_mode):
    run_script("tags", hook_mode, preload=hook_mode == "preload")


def test_graphs(run_script):
    run_script("graphs", "preload")


def test_symmetric_memory_leaves_the_graphs_pool_in_mid_capture(run_script):
    run_script("symmetric_memory")


@pytest.mark.parametrize(("hook_mode", "backend"), [("preload", "pinned"), ("torch", "mmap")])
def test_host_backup(run_script, hook_mode, backend):
    run_script("host_backup", hook_mode, backend, preload=hook_mode == "preload")


@pytest.mark.parametrize("retention", ["retain", "free"])
def test_writing_to_a_zero_copy_view(run_script, retention):
    run_script("edit_backup", retention)


@pytest.mark.parametrize("env", [{}, {"TMS_RETAIN_CPU_BACKUP": "1"}], ids=["property", "variable"])
def test_retention(run_script, env):
    run_script("retention", env=env)


def test_disk_backup_in_a_region(run_script, tmp_path):
    run_script("disk_backup", tmp_path / "not yet" / "mäde")


def test_disk_backup_as_miles_sets_it_up(run_script, tmp_path):
    env = {
        "TMS_INIT_ENABLE": "1",
        "TMS_INIT_ENABLE_CPU_BACKUP": "0",
        "TMS_INIT_ENABLE_DISK_BACKUP": "1",
        "TMS_DISK_BACKUP_CHUNK_MB": "16",
        "TMS_DISK_BACKUP_DIR": tmp_path / "cell0_rank0",
    }
    run_script("disk_backup", env=env)


@pytest.mark.parametrize("case", ["refuse", pytest.param("retry", marks=pytest.mark.exclusive)])
def test_margin(run_script, case):
    run_script("margin", case, env=WHOLE_PROCESS)


@pytest.mark.parametrize("name", ["whole_process", "private_names", "ipc"])
def test_whole_process_mode(run_script, name):
    run_script(name, env=WHOLE_PROCESS)


def test_a_launcher_finds_the_hook_for_its_workers(run_script):
    run_script("launcher", preload=False)


@pytest.mark.gpu
def test_slime_style_step(run_script):
    pytest.importorskip("transformers")
    run_script("trainer_step", env=WHOLE_PROCESS)
