"""`tms-integrations env`: print the variables that `run` would set."""

from __future__ import annotations

import argparse
import json
import os
import shlex

from tms_integrations.compat._environment import variables


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "env",
        help="print the variables that put programs on the torch_memory_saver overlay",
        description="Print the variables that make `import torch_memory_saver` give this "
        'package\'s overlay. In a shell: eval "$(tms-integrations env)"',
    )
    parser.add_argument("--json", action="store_true", help="print them as a Ray runtime_env")
    add_preload_option(parser)
    parser.set_defaults(func=_print)


def add_preload_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--preload",
        action="store_true",
        help="also put the hook in LD_PRELOAD; implied when TMS_INIT_ENABLE is on, or when "
        "torch_memory_saver's own hook is there",
    )


def _print(args: argparse.Namespace) -> int:
    changes = variables(os.environ, preload=args.preload)
    if args.json:
        print(json.dumps({"env_vars": changes}))
    else:
        for name, value in changes.items():
            print(f"export {name}={shlex.quote(value)}")
    return 0
