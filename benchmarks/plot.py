"""The README's picture: one panel of bars per figure, each on a linear scale of its own."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.plan import CONTENDERS
from benchmarks.report import quantity
from benchmarks.results import Results

_PANELS = {
    "first pause seconds": "First pause",
    "pause, unchanged seconds": "Pause, weights unchanged",
    "pause, 1% changed seconds": "Pause, 1% changed",
    "pause, all changed seconds": "Pause, all changed",
    "resume seconds": "Resume",
    "host bytes": "Host memory",
}
# Each peer at its best setting: upstream's default would dwarf every warm bar.
_ROWS = ("ours", "upstream-retain", "vllm", "raw")
_COLOURS = {"ours": "#1a73e8", "raw": "#cfd4da"}
_PEER_COLOUR = "#8a929b"


def draw(results: Results, path: Path) -> None:
    rows = [row for row in _ROWS if row in results.figures["weights"]]
    figure = Figure(figsize=(10, 4.4), layout="constrained", facecolor="white")
    panels = figure.subplots(2, 3, sharey=True).flatten()
    for panel, (name, title) in zip(panels, _PANELS.items(), strict=True):
        for position, row in enumerate(rows):
            value = results.value("weights", row, name)
            if value is not None:
                bars = panel.barh(position, value, color=_COLOURS.get(row, _PEER_COLOUR))
                panel.bar_label(bars, [quantity(value, name.split()[-1])], padding=3, fontsize=9)
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panel.set_yticks(range(len(rows)), [CONTENDERS[row] for row in rows], fontsize=9)
        panel.set_ylim(len(rows) - 0.4, -0.6)
        panel.set_xlim(0, panel.get_xlim()[1] * 1.3)
        panel.set_xticks([])
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    size = results.value("weights", next(iter(results.figures["weights"])), "data bytes") or 0
    gpu = results.machine.get("GPU", "one GPU")
    figure.suptitle(f"{quantity(size, 'bytes')} of bf16 weights on {gpu}; shorter is better")
    with rc_context({"svg.hashsalt": "benchmarks"}):  # The same run draws the same file.
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)
