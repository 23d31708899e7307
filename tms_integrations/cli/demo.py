"""`tms-integrations demo`: generate, pause, resume, and generate the same again."""

import argparse
from typing import Any

from tms_integrations.cli._failure import CommandError


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "demo",
        help="pause and resume a small language model",
        description="Generate tokens, pause the weights and the KV cache, resume them, and check "
        "that tokens and addresses are unchanged. Runs on the GPU if there is one.",
    )
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="a Hugging Face causal language model, by name or folder (default: a built-in one)",
    )
    parser.set_defaults(func=_run)


def _run(args: argparse.Namespace) -> int:
    from tms_integrations.cli._demo._cycle import run_cycle
    from tms_integrations.cli._demo._huggingface import HuggingFaceModel
    from tms_integrations.cli._demo._tiny import TinyModel

    changed = run_cycle(TinyModel() if args.model is None else HuggingFaceModel(args.model))
    if changed:
        raise CommandError(f"the {' and the '.join(changed)} changed over the pause")
    return 0
