"""The variables that each contender's process starts with. Nothing here imports torch."""

import importlib.util
import os
import sysconfig
from pathlib import Path

from benchmarks.plan import Job, Options

UPSTREAM_HOOK = "torch_memory_saver_hook_mode_preload"
WHOLE_PROCESS = {"TMS_INIT_ENABLE": "1", "TMS_INIT_ENABLE_CPU_BACKUP": "1"}


class NotInstalledError(Exception):
    """A peer is missing, so its jobs are left out."""


def for_job(job: Job, options: Options) -> dict[str, str]:
    env = dict(os.environ)
    # The worker is found as a module whichever folder the command was typed in.
    env["PYTHONPATH"] = _joined(env.get("PYTHONPATH"), str(Path(__file__).parents[1]))
    if options.folder:
        env["TMS_DISK_BACKUP_DIR"] = options.folder
    if "trainer" in job.suites:
        env.update(WHOLE_PROCESS)
    if job.contender.startswith("upstream"):
        env.update(upstream(env))
        env["TMS_RETAIN_CPU_BACKUP"] = "1" if job.contender == "upstream-retain" else "0"
    elif job.contender == "vllm":
        _folder_of("vllm")
        env.update(
            TMS_PLUGIN="0", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1"
        )
    elif "trainer" in job.suites:
        from tms_integrations.compat._environment import variables

        env.update(variables(env, preload=True))
    return env


def upstream(env: dict[str, str]) -> dict[str, str]:
    """Variables that preload the real torch_memory_saver's hook, which is its default mode."""
    site = _folder_of("torch_memory_saver").parent
    if not any(site.glob("torch_memory_saver-*.dist-info")):
        raise NotInstalledError(f"the torch_memory_saver in {site} is not the real package")
    # The hook links libcudart and loads before torch does, so the loader needs torch's copy.
    nvidia = Path(sysconfig.get_path("purelib"), "nvidia")
    runtimes = sorted(nvidia.glob("*/lib/libcudart.so.1[23]"), key=lambda path: path.suffix)
    variant = f"_cu{runtimes[-1].suffix[1:]}" if runtimes else ""
    hook = site / f"{UPSTREAM_HOOK}{variant}.abi3.so"
    variables = {"LD_PRELOAD": _joined(str(hook), env.get("LD_PRELOAD"))}
    if runtimes:
        variables["LD_LIBRARY_PATH"] = _joined(env.get("LD_LIBRARY_PATH"), str(runtimes[-1].parent))
    return variables


def _folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise NotInstalledError(f"{package} is not installed")
    return Path(spec.origin).parent


def _joined(*entries: str | None) -> str:
    return ":".join(filter(None, entries))
