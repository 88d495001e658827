"""Imports TensorFlow once, and forks a process for each script that it is given. It runs on Python 3.7."""

import json
import os
import runpy
import signal
import sys
import traceback

import tensorflow.compat.v1  # noqa: F401
from tensorflow.python.debug.wrappers import grpc_wrapper, hooks  # noqa: F401


def run_script(path, arguments, pipes):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(pipes[0], os.O_RDONLY), 0)
    os.dup2(os.open(pipes[1], os.O_WRONLY), 1)
    os.dup2(1, 2)
    sys.argv = [path, *arguments]
    try:
        runpy.run_path(path, run_name="__main__")
        print("The script exited normally.")
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        pid = os.fork()
        if pid == 0:
            run_script(*json.loads(line))
        print(pid, flush=True)
