"""`tms-integrations run`: become a program, with the torch_memory_saver overlay in place."""

from __future__ import annotations

import argparse
import os
import signal
from typing import NoReturn

from tms_integrations.cli._failure import CommandError
from tms_integrations.cli.env import add_preload_option
from tms_integrations.compat._environment import variables

# As in a shell.
_CANNOT_RUN, _NOT_FOUND = 126, 127


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a program written for torch_memory_saver on this package",
        description="Run COMMAND so that `import torch_memory_saver` gives this package's overlay, "
        "in it and in its children.",
        usage="%(prog)s [-h] [--preload] [--] COMMAND [ARGUMENT ...]",
    )
    add_preload_option(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(func=_run)


def _run(args: argparse.Namespace) -> NoReturn:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        raise CommandError("name a program, as in `tms-integrations run -- python train.py`", 2)
    env = {**os.environ, **variables(os.environ, preload=args.preload)}
    # Python ignores these two signals, and an ignored signal stays ignored across exec.
    handlers = {
        number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)
    }
    try:
        os.execvpe(command[0], command, env)
    except FileNotFoundError:
        raise CommandError(f"{command[0]!r}: no such program", _NOT_FOUND) from None
    except OSError as error:
        raise CommandError(f"cannot run {command[0]!r}: {error.strerror}", _CANNOT_RUN) from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
