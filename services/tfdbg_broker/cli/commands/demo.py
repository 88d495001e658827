"""`tfdbg-broker demo`: `up`, and a small model with a bug to find."""

import importlib.util
import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace

from tfdbg_broker.cli.commands.up import run_broker
from tfdbg_broker.cli.options.broker import add_supervisor_options, add_up_options
from tfdbg_broker.cli.options.environment import EnvironmentOptions, apply_environment
from tfdbg_broker.errors import UserError

_INTRODUCTION = """\
The demo trains a small conv net to classify rings and crosses. After some steps its loss becomes NaN.
Open the page to find the line that causes it. TensorFlow takes a few seconds to load.
"""


def configure_parser(parser: ArgumentParser) -> None:
    """Add the arguments of `demo` to `parser`."""
    parser.add_argument(
        "--session",
        action="store_true",
        help="debug a v1 session through TensorFlow's own wrapper, instead of Keras",
    )
    options = EnvironmentOptions(parser)
    add_up_options(options)
    add_supervisor_options(options)
    parser.epilog = "With none of --record, --health and --break-on, it runs as: --record --break-on harm"


def run_command(arguments: Namespace) -> int:
    """Run the broker with `arguments` and the demo model as its client. Return the exit code."""
    if importlib.util.find_spec("tensorflow") is None:
        raise UserError("the demo needs TensorFlow: pip install 'tfdbg-broker[tensorflow]'")
    apply_environment(arguments)
    if not (arguments.record or arguments.health or arguments.break_on):
        arguments.record, arguments.break_on = [""], ["harm"]
    module = f"tfdbg_broker.cli.demo.{'session' if arguments.session else 'keras'}_model"
    # TensorFlow's hardware log would scroll the page's URL out of view.
    log_variables = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}
    environment = {**log_variables, **os.environ, "KERAS_BACKEND": "tensorflow"}

    def start_model(address: str) -> subprocess.Popen[bytes]:
        print(_INTRODUCTION, flush=True)
        command = [sys.executable, "-m", module, address]
        # With the model in a new session, only the broker receives Ctrl+C, and it kills the model.
        return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)

    return run_broker(arguments, start_client=start_model)
