"""A run as Markdown tables."""

from collections.abc import Sequence

from benchmarks import targets
from benchmarks.plan import CONTENDERS, SUITES
from benchmarks.results import Results

_VERDICTS = {True: "met", False: "MISSED", None: "not measured"}


def markdown(results: Results) -> str:
    sections = [("Machine", _table([["", ""], *map(list, results.machine.items())]))]
    sections += [
        (suite.title, _suite_table(results, name))
        for name, suite in SUITES.items()
        if name in results.figures
    ]
    if results.figures:
        sections.append(("Targets", _targets_table(results)))
    for title, reasons in (("Left out", results.skipped), ("Failed", results.failures)):
        if reasons:
            sections.append((title, _table([["", "why"], *map(list, reasons.items())])))
    return "\n".join(f"## {title}\n\n{body}" for title, body in sections)


def quantity(value: float, unit: str) -> str:
    if unit == "bytes":
        return f"{value / 1e9:.2f} GB" if abs(value) >= 1e9 else f"{value / 1e6:.0f} MB"
    if abs(value) >= 0.9995:
        return f"{value:.2f} s"
    return f"{value * 1e3:.3g} ms" if abs(value) >= 0.9995e-3 else f"{value * 1e6:.3g} µs"


def _suite_table(results: Results, suite: str) -> str:
    columns = results.figures[suite]
    rows = [["", *(CONTENDERS.get(column, column) for column in columns)]]
    for figure in dict.fromkeys(name for figures in columns.values() for name in figures):
        label, unit = figure.rsplit(" ", 1)
        values = [results.value(suite, column, figure) for column in columns]
        rows.append([label, *("" if value is None else quantity(value, unit) for value in values)])
    return _table(rows)


def _targets_table(results: Results) -> str:
    rows = [["", "measured", "target", ""]]
    for target in targets.evaluate(results):
        measured = "" if target.value is None else f"{target.value:.2f}{target.unit}"
        bound = f"at {'least' if target.at_least else 'most'} {target.limit:g}{target.unit}"
        rows.append([target.name, measured, bound, _VERDICTS[target.met]])
    return _table(rows)


def _table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in cells)
