"""A service process under the supervisor. It reads its config from stdin and writes its status to stdout."""

import os
import shutil
import signal
import sys
import threading
import time
import traceback

import msgspec

from tfdbg_broker.cli.process.service_runner import run_service
from tfdbg_broker.common.connection_file import remove_connection
from tfdbg_broker.common.settings import Settings
from tfdbg_broker.errors import UserError

_ORPHAN_TIMEOUT_SECONDS = 10.0


class WorkerConfig(msgspec.Struct):
    """The first line of a worker's stdin."""

    settings: Settings
    runtime_directory: str  # contains the IPC sockets


class WorkerStatus(msgspec.Struct):
    """A worker's report that it is ready on `ports`, or that it failed."""

    ports: tuple[int, ...] = ()
    error: str | None = None  # why it cannot run


def main(service: str) -> int:
    """Run `service` with the config on stdin, and return the exit code."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    line = sys.stdin.buffer.readline()
    if not line:
        return 1
    config = msgspec.json.decode(line, type=WorkerConfig)
    threading.Thread(target=_exit_with_supervisor, args=(config,), daemon=True).start()
    try:
        run_service(service, config.settings, lambda ports: _send_status(WorkerStatus(ports)))
    except UserError as error:
        _send_status(WorkerStatus(error=str(error)))
        return 2
    except Exception as error:
        traceback.print_exc()
        _send_status(WorkerStatus(error=f"{type(error).__name__}: {error}"))
        return 1
    return 0


def _send_status(status: WorkerStatus) -> None:
    os.write(sys.stdout.fileno(), msgspec.json.encode(status) + b"\n")


def _exit_with_supervisor(config: WorkerConfig) -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the supervisor exits
    remove_connection(config.settings.store)
    shutil.rmtree(config.runtime_directory, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_TIMEOUT_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    exit_code = main(sys.argv[1])
    sys.stderr.flush()
    os._exit(exit_code)  # skip the cleanup of gRPC and Numba, which would exceed the stop timeout
