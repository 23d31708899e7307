"""A run's samples, and their form on disk."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Results:
    machine: dict[str, str] = field(default_factory=dict)
    # Suite, then contender (or case), then figure, then every sample.
    figures: dict[str, dict[str, dict[str, list[float]]]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def value(self, suite: str, column: str, figure: str) -> float | None:
        """The median, or for host memory the largest sample. None if it was not measured."""
        samples = self.figures.get(suite, {}).get(column, {}).get(figure)
        if not samples:
            return None
        return max(samples) if figure.endswith("host bytes") else statistics.median(samples)

    def save(self, path: Path, targets: object) -> None:
        path.write_text(json.dumps({**asdict(self), "targets": targets}, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        saved = json.loads(path.read_text())
        return cls(saved["machine"], saved["figures"], saved["skipped"], saved["failures"])
