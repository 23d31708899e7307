"""Turns a worker's report into Prometheus metrics. Both engines depend on prometheus_client."""

import functools
import os
from collections.abc import Mapping
from typing import Any

_BYTES = {"gpu": "device_bytes", "host": "host_bytes", "disk": "disk_bytes"}
_COUNTS = {"pause": ("pauses", "pause_seconds"), "resume": ("resumes", "resume_seconds")}
_IDLE_COUNTERS = {
    "wakes": "Wakes for a request.",
    "sleeps": "Releases after an idle time.",
    "evictions": "Releases that a neighbour asked for.",
    "waited_requests": "Requests that have waited for a wake or for their engine's turn.",
    "wait_seconds": "Time that those requests waited.",
    "refused_requests": "Those of them that were refused in the end.",
}


def shared_between_processes() -> bool:
    """Whether the engine's /metrics gathers what its other processes publish."""
    return bool(os.environ.get("PROMETHEUS_MULTIPROC_DIR"))


def publish(report: Mapping[str, Any]) -> None:
    """Bring this process's metrics up to date with one result of `EngineMemory.report`."""
    _instruments().update(report)
    if idle := report.get("idle"):
        publish_idle(idle)


def publish_idle(report: Mapping[str, Any]) -> None:
    """The same for one result of `Idler.report`."""
    _instruments().update_idle(report)


class _Instruments:
    def __init__(self) -> None:
        from prometheus_client import Counter, Gauge

        def gauge(name: str, meaning: str, *labels: str) -> Any:
            return Gauge(name, meaning, ["worker", *labels], multiprocess_mode="livemostrecent")

        def counter(name: str, meaning: str, *labels: str) -> Any:
            return Counter(name, meaning, ["worker", "tag", *labels])

        self._size = gauge("tms_tag_size_bytes", "Bytes allocated, paused or not.", "tag")
        self._bytes = gauge("tms_tag_bytes", "Bytes held in each place.", "tag", "place")
        self._paused = gauge("tms_tag_paused", "1 while the tag is released.", "tag")
        self._last = gauge("tms_last_move_seconds", "Time of the last pause or resume.", "tag")
        self._untagged = gauge("tms_untagged_bytes", "torch's GPU memory outside any tag.")
        self._other = gauge("tms_other_bytes", "The rest of the process's GPU memory.")
        self._undefined = gauge("tms_undefined_parameters", "Parameters that need a load.")
        self._valid = gauge("tms_weights_valid", "0 while undefined or half-updated.")
        self._version = gauge("tms_weights_version", "Updates since the engine started.")
        self._moves = counter("tms_moves_total", "Completed pauses and resumes.", "move")
        self._seconds = counter("tms_move_seconds_total", "Time spent in them.", "move")
        self._failures = counter("tms_move_failures_total", "Pauses and resumes that failed.")
        self._depth = gauge("tms_idle_depth", "0 awake; 1 no KV cache; 2 no weights; 3 no context.")
        self._waiting = gauge("tms_idle_waiting_requests", "Requests that wait for a wake now.")
        self._idle_counters = {
            name: Counter(f"tms_idle_{name}_total", meaning, ["worker"])
            for name, meaning in _IDLE_COUNTERS.items()
        }
        self._totals: dict[Any, float] = {}

    def update(self, report: Mapping[str, Any]) -> None:
        worker = report["worker"]
        self._untagged.labels(worker).set(report["untagged_bytes"])
        if report["other_bytes"] is not None:
            self._other.labels(worker).set(report["other_bytes"])
        if weights := report.get("weights"):
            self._undefined.labels(worker).set(len(weights["undefined"]))
            self._valid.labels(worker).set(not (weights["undefined"] or weights["half_updated"]))
            self._version.labels(worker).set(weights["version"])
        for tag, stats in report["tags"].items():
            self._size.labels(worker, tag).set(stats["size_bytes"])
            self._paused.labels(worker, tag).set(stats["state"] == "paused")
            self._last.labels(worker, tag).set(stats["last_move_seconds"])
            self._advance(self._failures.labels(worker, tag), stats["failures"])
            for place, field in _BYTES.items():
                self._bytes.labels(worker, tag, place).set(stats[field])
            for move, (count, seconds) in _COUNTS.items():
                self._advance(self._moves.labels(worker, tag, move), stats[count])
                self._advance(self._seconds.labels(worker, tag, move), stats[seconds])

    def update_idle(self, report: Mapping[str, Any]) -> None:
        worker = report["worker"]
        self._depth.labels(worker).set(report["depth"])
        self._waiting.labels(worker).set(report["waiting_requests"])
        for name, counter in self._idle_counters.items():
            self._advance(counter.labels(worker), report[name])

    def _advance(self, counter: Any, total: float) -> None:
        """Raise `counter` to `total`. A Prometheus counter can only be incremented."""
        counter.inc(max(0.0, total - self._totals.get(counter, 0.0)))
        self._totals[counter] = total


_instruments = functools.cache(_Instruments)
