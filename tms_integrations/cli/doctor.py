"""`tms-integrations doctor`: will this machine work, and if not, what to do about it."""

import argparse
import contextlib
import dataclasses
import json
import sys
import textwrap
from typing import Any

from tms_integrations import __version__
from tms_integrations.cli._checks.verdict import Verdict

_TEXT_COLUMN = 25


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check this machine, with a remedy for each problem",
        description="Check the driver, torch, the settings, host memory, the backup folder and "
        "the installed engines. Exits with 1 if a check fails, and with 0 otherwise.",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument("--strict", action="store_true", help="exit with 1 on a warning too")
    parser.set_defaults(func=_doctor)


def _doctor(args: argparse.Namespace) -> int:
    from tms_integrations.cli._checks import run_checks

    with contextlib.redirect_stdout(sys.stderr):  # engines may print as they are imported
        findings = run_checks()
    failing = ("error", "warning") if args.strict else ("error",)
    passed = not any(finding.status in failing for finding in findings.values())
    if args.json:
        checks = [{"name": name, **dataclasses.asdict(one)} for name, one in findings.items()]
        print(json.dumps({"version": __version__, "ok": passed, "checks": checks}, indent=2))
    else:
        print(_report(findings))
    return 0 if passed else 1


def _report(findings: dict[str, Verdict]) -> str:
    lines = [f"tms-integrations {__version__}", ""]
    for name, finding in findings.items():
        lines.append(_wrap(f"{finding.status:<9}{name}", finding.detail))
        if finding.remedy:
            lines.append(_wrap("", f"Remedy: {finding.remedy}"))
    errors = sum(finding.status == "error" for finding in findings.values())
    warnings = sum(finding.status == "warning" for finding in findings.values())
    return "\n".join([*lines, "", f"{errors} error(s), {warnings} warning(s)"])


def _wrap(label: str, text: str) -> str:
    return textwrap.fill(
        text,
        width=100,
        initial_indent=label.ljust(_TEXT_COLUMN),
        subsequent_indent=" " * _TEXT_COLUMN,
        break_long_words=False,
        break_on_hyphens=False,
    )
