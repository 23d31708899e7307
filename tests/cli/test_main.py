"""Arguments, and how errors become exit codes."""

import os
import subprocess
import sys

import pytest

import tms_integrations
from tests.conftest import python_environment
from tms_integrations import cli
from tms_integrations.cli._failure import CommandError


def test_version_and_help(command):
    assert command("--version").stdout == f"tms-integrations {tms_integrations.__version__}\n"
    assert {"demo", "doctor", "run", "env"} <= set(command("--help").stdout.split())


@pytest.mark.parametrize("arguments", [[], ["dmeo"], ["doctor", "--jsno"], ["demo", "--model"]])
def test_wrong_usage_exits_with_2(command, arguments):
    result = command(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert "usage: tms-integrations" in result.stderr


def test_parsing_arguments_does_not_import_torch(run_python):
    run_python(
        """
        import contextlib, sys
        from tms_integrations.cli import main

        with contextlib.suppress(SystemExit):
            main(["--help"])
        assert "torch" not in sys.modules
    """,
        fresh=True,
    )


def fail_with(monkeypatch, error):
    def fail(args):
        raise error

    monkeypatch.setattr(cli.demo, "_run", fail)
    return cli.main(["demo"])


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (tms_integrations.BackupError("the cause"), 1),
        (ValueError("the cause"), 1),
        (OSError("the cause"), 1),
        (CommandError("the cause", 127), 127),
    ],
)
def test_expected_error_is_one_line(monkeypatch, capsys, error, code):
    assert fail_with(monkeypatch, error) == code
    assert capsys.readouterr() == ("", "tms-integrations: error: the cause\n")


def test_ctrl_c_is_quiet_and_a_bug_keeps_its_traceback(monkeypatch, capsys):
    assert fail_with(monkeypatch, KeyboardInterrupt()) == 130
    assert capsys.readouterr() == ("", "")
    with pytest.raises(ZeroDivisionError):
        fail_with(monkeypatch, ZeroDivisionError())


def test_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        [sys.executable, "-m", "tms_integrations", "env"],
        env=python_environment(),
        stdout=writer,
        stderr=subprocess.PIPE,
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")
