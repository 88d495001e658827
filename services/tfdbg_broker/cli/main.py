"""Dispatches to a command, and reports a UserError as one line with exit code 2."""

import argparse
import importlib
import io
import os
import re
import sys
from typing import NoReturn

from tfdbg_broker.errors import UserError

COMMANDS = {
    "up": "start the debugger and wait for programs to connect",
    "demo": "start the debugger with a small model that has a bug to find",
    "replay": "serve the page on a store, read-only",
    "ls": "list recordings, or one recording's tensors",
    "show": "print a tensor's values and health",
    "export": "write a tensor to .npy, .npz or .csv, or the graph to JSON",
    "explain": "find the origin of non-finite values",
    "diff": "find the first difference between two recordings",
    "import": "convert TensorFlow debug dumps to recordings",
    "compact": "compress finished recordings",
    "rm": "delete a finished recording",
    "serve": "run a single service, for deployments",
}


class _CommandParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raise `message` as a UserError, instead of printing the usage and exiting."""
        raise UserError(f"{message} (see `{self.prog} --help`)")


def _join_negative_slices(argv: list[str]) -> list[str]:
    """Rewrite `--time -3:` in `argv` as `--time=-3:`. Before Python 3.14, argparse reads `-3:` as a flag."""
    joined: list[str] = []
    for argument in argv:
        flag = joined[-1] if joined else ""
        is_slice_flag = len(flag) > 2 and any(name.startswith(flag) for name in ("--time", "--slice"))
        if is_slice_flag and re.match(r"-[0-9]", argument):
            joined[-1] = f"{flag}={argument}"
        else:
            joined.append(argument)
    return joined


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Parse `argv`. The result's `run_command` attribute is the handler of the selected command."""
    parser = _CommandParser(prog="tfdbg-broker", description="A debugger for machine-learning models.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        # Only the selected command is imported, so that `ls` loads neither gRPC nor the web server.
        if argv[:1] == [name]:
            module = importlib.import_module(f"tfdbg_broker.cli.commands.{name.replace('import', 'import_')}")
            module.configure_parser(command)
            command.set_defaults(run_command=module.run_command)
    return parser.parse_args(_join_negative_slices(argv) or ["--help"])


def main() -> int:
    """Run the command in `sys.argv` and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    try:
        if os.name != "posix":
            raise UserError("the commands need Linux or macOS: run them in WSL. Only probes run on Windows")
        arguments = parse_arguments(sys.argv[1:])
        exit_code: int = arguments.run_command(arguments)
        sys.stdout.flush()
    except UserError as error:
        print(f"tfdbg-broker: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Redirect stdout so that the flush at exit cannot fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return exit_code
