"""`tms-integrations run` and `tms-integrations env`."""

import json
import shlex
import signal
import sys

import pytest

from tests.compat import launch
from tests.compat.launch import COMMAND
from tms_integrations.compat._environment import HOOK_STEM, OVERLAY, variables

HOOK = str(OVERLAY / f"{HOOK_STEM}.abi3.so")
AWKWARD = "a b'\"$(touch made)`touch made`;*\\é"


def run(*words, env=None, **options):
    return launch.run([*COMMAND, "run", *words], env, **options)


def printed_variables(*options, env=None):
    return json.loads(launch.run([*COMMAND, "env", "--json", *options], env).stdout)["env_vars"]


def test_the_program_imports_the_overlay():
    result = run("--", sys.executable, "-c", "import torch_memory_saver as t; print(t.__file__)")
    assert result.stdout == f"{OVERLAY}/torch_memory_saver/__init__.py\n"


@pytest.mark.parametrize("separator", [["--"], []])
def test_arguments_reach_the_program_as_they_are(separator):
    arguments = ["--preload", "-h", "--", "", AWKWARD]
    result = run(*separator, "printf", "[%s]", *arguments)
    assert result.stdout == "".join(f"[{argument}]" for argument in arguments)


def test_the_exit_code_and_signals_are_the_programs():
    assert run("sh", "-c", "exit 7", check=False).returncode == 7
    assert run("sh", "-c", "kill -PIPE $$", check=False).returncode == -signal.SIGPIPE


def test_a_program_that_cannot_start_is_named(tmp_path):
    (tmp_path / "data").touch()
    for words, code, message in [
        ([], 2, "name a program"),
        (["--"], 2, "name a program"),
        (["no-such-program"], 127, "'no-such-program'"),
        ([tmp_path / "data"], 126, "Permission denied"),
    ]:
        result = run(*words, check=False)
        assert result.returncode == code
        assert message in result.stderr and "Traceback" not in result.stderr


def test_neither_command_imports_torch():
    for words in (["env"], ["run", "true"]):
        imports = launch.run([*COMMAND, *words], {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
        assert "tms_integrations.cli" in names and "torch" not in names


def test_the_hook_is_preloaded_only_when_it_is_wanted():
    assert "LD_PRELOAD" not in printed_variables(env={"TMS_INIT_ENABLE": "0"})
    assert printed_variables("--preload")["LD_PRELOAD"] == HOOK
    assert printed_variables(env={"TMS_INIT_ENABLE": "true"})["LD_PRELOAD"] == HOOK
    assert run("--preload", "printenv", "LD_PRELOAD").stdout == f"{HOOK}\n"


def test_a_misspelt_switch_is_an_error():
    result = run("true", env={"TMS_INIT_ENABLE": "yse"}, check=False)
    assert result.returncode == 1 and "TMS_INIT_ENABLE" in result.stderr


@pytest.mark.parametrize("name", [f"{HOOK_STEM}_cu13.abi3.so", "torch_memory_saver_cpp.abi3.so"])
def test_upstreams_hook_is_replaced_and_other_entries_stay(name):
    changes = variables({"LD_PRELOAD": f"/torch_memory_saver/libx.so /site/{name}:libm.so.6"})
    assert changes["LD_PRELOAD"] == f"{HOOK}:/torch_memory_saver/libx.so:libm.so.6"


def test_applying_the_variables_twice_changes_nothing():
    once = variables({"PYTHONPATH": "/a::/b"}, preload=True)
    assert once["PYTHONPATH"] == f"{OVERLAY}:/a::/b"
    assert variables(once) == once


def test_an_empty_path_does_not_become_the_current_folder():
    assert variables({"PYTHONPATH": ""}) == variables({}) == {"PYTHONPATH": str(OVERLAY)}


def test_a_shell_gets_the_values_as_text(tmp_path):
    path = f"{launch.python_environment()['PYTHONPATH']}:{AWKWARD}"
    script = f'eval "$({shlex.join(COMMAND)} env)"; printenv PYTHONPATH'
    result = launch.run(["sh", "-c", script], {"PYTHONPATH": path}, cwd=tmp_path)
    assert result.stdout == f"{OVERLAY}:{path}\n"
    assert not list(tmp_path.iterdir())
