"""The checks of `tms-integrations doctor`, in the order of its report."""

from collections.abc import Callable
from functools import partial

from tms_integrations.cli._checks.verdict import Verdict, error


def run_checks() -> dict[str, Verdict]:
    from tms_integrations.cli._checks import environment, gpu, host, idling

    checks: dict[str, Callable[[], Verdict]] = {
        "torch": gpu.torch_version,
        "driver": gpu.driver,
        "virtual_memory": gpu.virtual_memory,
        "nvrtc": gpu.nvrtc,
        "allocator": environment.allocator,
        "preload": environment.preload,
        "settings": environment.variables,
        "huge_pages": host.huge_pages,
        "locked_memory": host.locked_memory,
        "host_memory": host.memory,
        "bookings": host.bookings,
        "backup_folder": host.backup_folder,
        "sglang": partial(environment.engine, "sglang"),
        "vllm": partial(environment.engine, "vllm"),
        "neighbours": idling.neighbours,
        "free_memory": idling.free_memory,
        "context_release": idling.context_release,
    }
    return {name: _run(check) for name, check in checks.items()}


def _run(check: Callable[[], Verdict]) -> Verdict:
    try:
        return check()
    except Exception as failure:  # on a broken machine, the other checks matter most
        return error(
            f"the check could not run: {type(failure).__name__}: {failure}",
            "Fix the errors above. If there are none, reinstall torch and tms-integrations.",
        )
