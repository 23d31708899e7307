"""`tms-integrations stats`: who holds this machine's GPU memory, or where a server's memory is."""

import argparse
import json
from typing import Any

from tms_integrations.cli import _overview
from tms_integrations.cli._failure import CommandError

# Longer than an engine waits for memory by default, since it answers nothing meanwhile.
_TIMEOUT_SECONDS = 90


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "stats",
        help="show the engines and trainers on this machine's GPUs, or one server's memory",
        description="Without a URL, show this user's engines and trainers on this machine's GPUs. "
        "With one, print each tag's memory, and what lies outside any tag, for the workers of a "
        "running SGLang or vLLM server.",
    )
    parser.add_argument("url", metavar="URL", nargs="?", help="a server, such as localhost:30000")
    parser.add_argument("--api-key", help="the server's key, if it has one")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.set_defaults(func=_stats)


def _stats(args: argparse.Namespace) -> int:
    if args.url is None:
        if args.api_key is not None:
            raise CommandError("--api-key is for a server, so give that server's URL too", 2)
        overview = _overview.collect()
        print(json.dumps(overview, indent=2) if args.json else _overview.text(overview))
        return 0
    reports = _fetch(args.url, args.api_key)
    if args.json:
        figures = [{k: v for k, v in report.items() if k != "table"} for report in reports]
        print(json.dumps(figures, indent=2))
    else:
        print("\n\n".join(map(_worker_text, reports)))
    return 0


def _worker_text(report: dict[str, Any]) -> str:
    text = f"Worker {report['worker']}\n{report['table']}"
    if idle := report.get("idle"):
        text += f"\nIdling: {idle['state']}; wakes: {idle['wakes']}; evictions: {idle['evictions']}"
    return text


def _fetch(url: str, api_key: str | None) -> list[dict[str, Any]]:
    from tms_integrations._engines.client.http import Server
    from tms_integrations._engines.client.protocol import EngineError
    from tms_integrations.sglang import client as sglang
    from tms_integrations.vllm import client as vllm

    server = Server(url, api_key=api_key, admin_api_key=None, timeout=_TIMEOUT_SECONDS)
    try:
        client = vllm.for_server(server) or sglang.for_server(server)
        reports = client.reports() if client else None
    except EngineError as error:
        raise CommandError(str(error)) from None
    if reports is None:
        raise CommandError(f"{server.url} is neither {sglang.SERVER_KIND} nor {vllm.SERVER_KIND}")
    if not reports:
        raise CommandError(
            f"the engine at {server.url} does not run on tms-integrations. Start it with "
            "--enable-memory-saver, and run `tms-integrations doctor` in its environment"
        )
    return reports
