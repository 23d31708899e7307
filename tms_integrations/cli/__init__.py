"""The `tms-integrations` command.

Each command is a module whose `register(subparsers)` sets `func`. The modules import torch only
inside `func`, so that `--help`, `run` and `env` start at once.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from tms_integrations import __version__
from tms_integrations.cli import demo, doctor, env, run, stats
from tms_integrations.cli._failure import CommandError

__all__ = ["main"]

_PROGRAM = "tms-integrations"


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        argv: The arguments after the program's name. By default, those of this process.

    Returns:
        The exit code: 0 for success, 1 for a failure, 130 after Ctrl-C.

    Raises:
        SystemExit: For wrong usage (code 2), `--help` and `--version`.
    """
    args = _parser().parse_args(argv)
    try:
        code: int = args.func(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes stdout once more at exit, and would complain about the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if not _explains_itself(error):
            raise
        print(f"{_PROGRAM}: error: {error}", file=sys.stderr)
        return error.exit_code if isinstance(error, CommandError) else 1
    return code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=_PROGRAM, description="Pause and resume GPU memory without changing its addresses."
    )
    parser.add_argument("--version", action="version", version=f"{_PROGRAM} {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (demo, doctor, stats, run, env):
        command.register(subparsers)
    return parser


def _explains_itself(error: Exception) -> bool:
    """Tell errors meant for the user from bugs, which keep their traceback."""
    if isinstance(error, CommandError | ValueError | OSError | ImportError):
        return True
    from tms_integrations.errors import MemorySaverError

    return isinstance(error, MemorySaverError)
