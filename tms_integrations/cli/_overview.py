"""What `tms-integrations stats` shows of this machine."""

import time
from collections.abc import Mapping
from typing import Any

from tms_integrations._base.tables import aligned
from tms_integrations._base.units import format_bytes, format_seconds
from tms_integrations._engines.wording import printable
from tms_integrations._native import nvml
from tms_integrations._neighbours import Notice, read_notices

_NOBODY = (
    "No engine or trainer of this user runs on tms-integrations here. One in another container "
    "shows only if the two share /dev/shm."
)


def collect() -> dict[str, Any]:
    """The processes, and the GPUs that they use, as plain data."""
    notices = {notice.id: notice for notice in read_notices()}
    ranks = {rank for notice in notices.values() for rank in notice.ranks}
    shown = [_figures(notice, notices) for notice in notices.values() if notice.id not in ranks]
    gpus = [_gpu(uuid) for uuid in sorted({uuid for one in shown for uuid in one["gpus"]})]
    return {
        "gpus": sorted(gpus, key=_label),
        "processes": sorted(shown, key=lambda one: (one["kind"], one["name"], one["pid"])),
    }


def _figures(notice: Notice, notices: Mapping[str, Notice]) -> dict[str, Any]:
    parts = [notice, *(notices[rank] for rank in notice.ranks if rank in notices)]
    return {
        "kind": notice.kind,
        "name": notice.name,
        "pid": notice.pid,
        "gpus": list(notice.gpus),
        "state": notice.state,
        "held_bytes": sum(part.held_bytes for part in parts),
        "released_bytes": sum(part.released_bytes for part in parts),
        "idle_seconds": None if notice.idle_since is None else time.monotonic() - notice.idle_since,
    }


def _gpu(uuid: str) -> dict[str, Any]:
    try:
        number, free, total = nvml.gpu_memory(uuid)
    except OSError:  # such as a GPU that only another container has
        return {"uuid": uuid, "number": None, "free_bytes": None, "total_bytes": None}
    return {"uuid": uuid, "number": number, "free_bytes": free, "total_bytes": total}


def _label(gpu: Mapping[str, Any]) -> str:
    return str(gpu["uuid"][:8] if gpu["number"] is None else gpu["number"])


def text(overview: Mapping[str, Any]) -> str:
    if not overview["processes"]:
        return _NOBODY
    labels = {gpu["uuid"]: _label(gpu) for gpu in overview["gpus"]}
    rows = [["GPU", "kind", "name", "pid", "state", "held", "released", "idle"]]
    for one in overview["processes"]:
        gpus = ",".join(sorted(labels[uuid] for uuid in one["gpus"]))
        sizes = map(format_bytes, (one["held_bytes"], one["released_bytes"]))
        idle = "" if one["idle_seconds"] is None else format_seconds(round(one["idle_seconds"]))
        name = printable(one["name"])
        rows.append([gpus, one["kind"], name, str(one["pid"]), one["state"], *sizes, idle])
    free = [
        f"GPU {gpu['number']} has {format_bytes(gpu['free_bytes'])} of "
        f"{format_bytes(gpu['total_bytes'])} free."
        for gpu in overview["gpus"]
        if gpu["number"] is not None
    ]
    return "\n".join([*aligned(rows, "<<<><>>>"), "", *free]).rstrip()
