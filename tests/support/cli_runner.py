"""Runs the `tfdbg-broker` command in the test process."""

import contextlib
import io
import os
import sys
from typing import NamedTuple
from unittest import mock

from tfdbg_broker.cli.main import main


class CommandResult(NamedTuple):
    """The exit code, stdout and stderr of a command."""

    code: int
    out: str
    err: str


def run_command(*arguments: object) -> CommandResult:
    """Run the command with `arguments`, converted to text, as if the terminal had 100 columns."""
    stdout_bytes, stderr = io.BytesIO(), io.StringIO()
    stdout = io.TextIOWrapper(stdout_bytes, "utf-8", write_through=True)
    with (
        mock.patch.object(sys, "argv", ["tfdbg-broker", *map(str, arguments)]),
        mock.patch.dict(os.environ, COLUMNS="100"),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        code = main()
    return CommandResult(code, stdout_bytes.getvalue().decode(), stderr.getvalue())
