"""The preload library by itself, and getting it into LD_PRELOAD."""

import os
import re
import shutil
import sys

import pytest

from tests.compat import launch
from tms_integrations import configure_subprocess
from tms_integrations._native import paths
from tms_integrations.compat._environment import HOOK_STEM, OVERLAY

HOOKS = [
    paths.HOOK,
    *(OVERLAY / f"{HOOK_STEM}{variant}.abi3.so" for variant in ("", "_cu12", "_cu13")),
]
LISTS = ["{0}", "libm.so.6:{0}", "{0}:libm.so.6", "{0}:{0}", "libm.so.6 {0}", " {0}  libm.so.6:"]


@pytest.fixture(params=HOOKS, ids=lambda path: path.name)
def hook(request):
    return request.param


@pytest.mark.parametrize("entries", LISTS)
@pytest.mark.parametrize("whole_process", ["0", "1", "nonsense"])
def test_a_program_without_cuda_does_not_notice_it(hook, entries, whole_process):
    env = {"LD_PRELOAD": entries.format(hook), "TMS_INIT_ENABLE": whole_process, "LD_AUDIT": None}
    result = launch.run([shutil.which("true")], env)
    assert (result.stdout, result.stderr) == ("", "")


def test_it_loads_nothing_at_start_up(hook):
    def libraries(env):
        maps = launch.run(["cat", "/proc/self/maps"], env).stdout
        return {os.path.basename(path) for path in re.findall(r"/\S+\.so\S*", maps)}

    added = libraries({"LD_PRELOAD": hook, **launch.WHOLE_PROCESS}) - libraries({})
    # Before glibc 2.34 these two are libraries of their own.
    added = {name for name in added if not name.startswith(("libdl", "libpthread"))}
    assert added == {hook.resolve().name}


@pytest.mark.skipif(not shutil.which("nm"), reason="needs binutils")
def test_it_replaces_two_functions_whatever_their_version(hook):
    symbols = launch.run(["nm", "-D", "--defined-only", hook]).stdout
    names = {line.split()[-1] for line in symbols.splitlines()}
    # An unversioned name answers callers of libcudart.so.12 and .13 alike.
    ours_or_upstreams = ("tmsi_", "_", "tms_", "set_memory_margin_bytes")
    assert {name for name in names if not name.startswith(ours_or_upstreams)} == {
        "cudaMalloc",
        "cudaFree",
    }


@pytest.mark.parametrize("entries", LISTS)
def test_it_is_found_however_the_list_is_written(entries):
    code = "from tms_integrations._native import preload; print(preload.loaded())"
    for hook in HOOKS[:2]:
        env = {"LD_PRELOAD": entries.format(hook)}
        assert launch.run([sys.executable, "-c", code], env).stdout == "True\n"


def test_it_is_not_found_when_it_is_only_named():
    code = f"""
import os
os.environ["LD_PRELOAD"] = {str(HOOKS[0])!r}
from tms_integrations._native import preload
print(preload.loaded())
"""
    assert launch.run([sys.executable, "-c", code], {"LD_PRELOAD": None}).stdout == "False\n"


@pytest.mark.parametrize("before", [None, "", "libm.so.6", " libm.so.6  libz.so.1:"])
def test_configure_subprocess_adds_it_and_restores_the_variable_exactly(monkeypatch, before):
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    if before is not None:
        monkeypatch.setenv("LD_PRELOAD", before)
    with pytest.raises(KeyError), configure_subprocess(), configure_subprocess():
        entries = os.environ["LD_PRELOAD"].replace(":", " ").split()
        raise KeyError
    assert entries == [str(HOOKS[0]), *(before or "").replace(":", " ").split()]
    assert os.environ.get("LD_PRELOAD") == before


@pytest.mark.cuda
@pytest.mark.parametrize("ours_first", [True, False])
def test_it_refuses_to_run_beside_upstreams_hook(run_python, ours_first):
    env = launch.upstream_variables()
    hooks = [str(HOOKS[0]), env["LD_PRELOAD"]]
    env["LD_PRELOAD"] = ":".join(hooks if ours_first else reversed(hooks))
    run_python(
        """
        import pytest
        from tms_integrations import MemorySaverError, torch_memory_saver as saver

        with pytest.raises(MemorySaverError, match="LD_PRELOAD"), saver.region():
            pass
        """,
        env,
    )
