"""Programs to debug, each in a process of its own."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil

from tests.support.broker import TIMEOUT_SECONDS, ProcessOutput

ROOT = Path(__file__).parents[2]
TF1_PYTHON = ROOT / ".venv-tf1/bin/python"
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "2", "PYTHONWARNINGS": "ignore", "CUDA_VISIBLE_DEVICES": ""}

# What a program needs to use TensorFlow's own clients, the same on 1.15 and 2.x. It runs on Python 3.7.
SESSION_PRELUDE = """\
import sys
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.debug.wrappers import framework, grpc_wrapper, hooks
tf.disable_eager_execution()
Wrapper = grpc_wrapper.TensorBoardDebugWrapperSession
ADDRESS = sys.argv[1]

def build_config(threads=1, **options):
    session_config = tf.ConfigProto(inter_op_parallelism_threads=threads, **options)
    session_config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    session_config.graph_options.rewrite_options.disable_meta_optimizer = True
    return session_config

def run_session(session, *arguments, **options):
    result = session.run(*arguments, **options)
    if isinstance(result, Exception):  # the wrappers return errors
        raise result
    return result

def print_line(*words):
    print(*words, flush=True)

"""


def _write_script(directory, name, source):
    """Write `source` to `name` atomically, since an earlier process may be reading that file."""
    temporary = Path(directory, f"{name}.temporary")
    temporary.write_text(source)
    return temporary.replace(Path(directory, name))


class ClientProgram:
    """Runs `source` as a script in `directory`. `send_line` answers an `input()` in it."""

    def __init__(
        self, directory, source, *arguments, name="train.py", python=sys.executable, prefix=(), env=None
    ):
        self.path = _write_script(directory, name, textwrap.dedent(source))
        self.process = subprocess.Popen(
            [*prefix, str(python), str(self.path), *map(str, arguments)],
            cwd=directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env={**os.environ, **QUIET, "PYTHONPATH": str(ROOT), **(env or {})},
        )
        self._output = ProcessOutput(self.process.stdout)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.kill()
        if error:
            print(f"--- the output of {self.path.name} ---\n{self.output[-6000:]}")

    @property
    def output(self):
        return self._output.text

    def wait_for_output(self, text, count=1, timeout=TIMEOUT_SECONDS):
        self._output.wait_for(text, count, timeout)

    def send_line(self, line=""):
        self.process.stdin.write(f"{line}\n")
        self.process.stdin.flush()

    def finish(self, timeout=TIMEOUT_SECONDS):
        """Wait up to `timeout` seconds for a successful exit, and return the output."""
        self._output.wait_for_end(timeout)
        assert self.process.wait(timeout) == 0, self.output[-4000:]
        return self.output

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()


def start_session_program(directory, source, address, *arguments, **options):
    return ClientProgram(directory, SESSION_PRELUDE + textwrap.dedent(source), address, *arguments, **options)


class ForkServer:
    """Forks stock clients from one process, which saves importing TensorFlow for each."""

    def __init__(self, python):
        self.process = subprocess.Popen(
            [str(python), "-m", "tests.support.fork_server"],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env={**os.environ, **QUIET},
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.communicate()

    def start(self, directory, source, address, *arguments, name="train.py"):
        path = _write_script(directory, name, SESSION_PRELUDE + textwrap.dedent(source))
        return ForkedProgram(self.process, path, [address, *map(str, arguments)])


class ForkedProgram(ClientProgram):
    def __init__(self, server, path, arguments):
        self.path = path
        with tempfile.TemporaryDirectory() as directory:
            pipes = [f"{directory}/in", f"{directory}/out"]
            for pipe in pipes:
                os.mkfifo(pipe)
            print(json.dumps([str(path), arguments, pipes]), file=server.stdin, flush=True)
            self.process = psutil.Process(int(server.stdout.readline()))
            self.process.stdin = Path(pipes[0]).open("w")  # noqa: SIM115
            self._output = ProcessOutput(Path(pipes[1]).open(errors="replace"))  # noqa: SIM115

    def finish(self, timeout=TIMEOUT_SECONDS):
        self._output.wait_for_end(timeout)
        assert "The script exited normally." in self.output, self.output[-4000:]
        return self.output

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):  # psutil detects a reused pid
            self.process.kill()
        self._output.wait_for_end()
        self.process.stdin.close()
