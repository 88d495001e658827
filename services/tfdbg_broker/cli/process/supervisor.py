"""Starts the services as processes, restarts those that die or stall, and stops them in order."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

import msgspec
from msgspec.structs import replace

from tfdbg_broker.cli.process.service_runner import ENVIRONMENT, SERVICES
from tfdbg_broker.cli.process.watchdog import ActiveClock, StallDetector, Watchdog
from tfdbg_broker.cli.process.worker import WorkerConfig, WorkerStatus
from tfdbg_broker.common import limits
from tfdbg_broker.common.settings import Settings
from tfdbg_broker.errors import UserError

_ARENA_BYTES = 128 * limits.MIB
_START_TIMEOUT_SECONDS = 60.0
_STOP_TIMEOUT_SECONDS = 2.7
_FLUSH_TIMEOUT_SECONDS = 120.0  # history may still be writing received data
_KILL_TIMEOUT_SECONDS = 5.0  # a process in uninterruptible I/O outlives SIGKILL
_MAX_CONSECUTIVE_CRASHES = 5  # each before the service was ready or soon after
_STABLE_UPTIME_SECONDS = 10.0
_MAX_SOCKET_DIRECTORY_BYTES = 70  # a socket path is limited to about 100 bytes
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class ServiceFailed(Exception):
    """A service keeps crashing."""


@dataclass
class _WorkerProcess:
    service: str
    process: "subprocess.Popen[bytes]"
    crash_count: int
    watchdog: Watchdog
    ready_at: float | None = None
    error: str | None = None
    stalled: bool = False


class Supervisor:
    """Owns one worker process per service."""

    def __init__(self, settings: Settings, runtime_directory: str, heartbeat_timeout: float) -> None:
        self.settings = settings
        self.stop_requested = False
        self._runtime_directory = runtime_directory
        self._heartbeat_timeout = heartbeat_timeout
        self._stall_counts: Counter[str] = Counter()
        self._workers: dict[str, _WorkerProcess] = {}
        self._selector = selectors.DefaultSelector()
        self._started = False

    def start(self) -> None:
        """Start every service and wait until all are ready. `settings` then holds the bound ports."""
        for service in SERVICES:
            self._spawn_worker(service, crash_count=0)
        clock = ActiveClock()
        while not self.stop_requested and (
            unready := [name for name, worker in self._workers.items() if not worker.ready_at]
        ):
            if clock.advance() > _START_TIMEOUT_SECONDS:
                raise ServiceFailed(
                    f"{' and '.join(unready)} did not start in {_START_TIMEOUT_SECONDS:.0f} s"
                )
            self.poll_workers()
        self._started = True

    def poll_workers(self) -> None:
        """Wait up to 50 ms for worker status messages, and restart any worker that exited or stalled."""
        for key, _ in self._selector.select(0.05):
            worker: _WorkerProcess = key.data
            assert worker.process.stdout
            if line := worker.process.stdout.readline():
                self._handle_status(worker, msgspec.json.decode(line, type=WorkerStatus))
            else:
                self._selector.unregister(key.fileobj)
                self._handle_exit(worker)
        for worker in self._workers.values():
            if worker.ready_at or self._started:  # the first start has its own timeout
                self._kill_if_stalled(worker)

    def stop(self) -> None:
        """Terminate all services, waiting for ingest and history to store what they received."""
        # Signal all at once: ingest releases the clients, and history runs until ingest has flushed.
        for worker in self._workers.values():
            worker.process.terminate()
            worker.process.send_signal(signal.SIGCONT)
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        for worker in sorted(self._workers.values(), key=lambda worker: worker.service == "history"):
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(max(deadline - time.monotonic(), 0))
            if worker.process.poll() is None and worker.service in ("history", "ingest"):
                self._wait_for_flush(worker)
            worker.process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.communicate(timeout=_KILL_TIMEOUT_SECONDS)
            worker.watchdog.close()

    def handle_stop_signal(self, signal_number: int, frame: FrameType | None) -> None:
        """Set `stop_requested`. The signal handler arguments `signal_number` and `frame` are unused."""
        self.stop_requested = True

    def _wait_for_flush(self, worker: _WorkerProcess) -> None:
        _print_message(
            f"waiting for {worker.service} to store what was received; press Ctrl+C again to stop waiting"
        )
        self.stop_requested = False
        clock = ActiveClock()
        while worker.process.poll() is None and not self.stop_requested:
            if clock.advance() > _FLUSH_TIMEOUT_SECONDS or self._kill_if_stalled(worker):
                cause = worker.error or f"it did not finish in {_FLUSH_TIMEOUT_SECONDS:.0f} s"
                _print_message(f"killing {worker.service}, so the last entries may not be stored: {cause}")
                return
            worker.process.send_signal(signal.SIGCONT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(0.05)

    def _kill_if_stalled(self, worker: _WorkerProcess) -> bool:
        """Kill `worker` if its heartbeat stopped, and return whether it did. `poll_workers` restarts it."""
        if not worker.stalled and worker.process.poll() is None and (cause := worker.watchdog.detect_stall()):
            worker.stalled, worker.error = True, cause
            self._stall_counts[worker.service] += 1
            worker.process.kill()
        return worker.stalled

    def _spawn_worker(self, service: str, crash_count: int) -> None:
        heartbeat_reader, heartbeat_writer = os.pipe()
        os.set_blocking(heartbeat_reader, False)
        os.set_blocking(heartbeat_writer, False)
        arena = self.settings.arena_fd
        arena_fds = [arena] if arena is not None and service in ("ingest", "history") else []
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tfdbg_broker.cli.process.worker", service],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=ENVIRONMENT | dict(os.environ),
            pass_fds=[heartbeat_writer, *arena_fds],
            start_new_session=True,  # only the supervisor receives Ctrl+C
        )
        os.close(heartbeat_writer)
        assert process.stdin and process.stdout
        settings = replace(self.settings, heartbeat_fd=heartbeat_writer)
        # The settings go through stdin, which keeps the token out of the process list.
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode(WorkerConfig(settings, self._runtime_directory)) + b"\n")
        detector = StallDetector(self._heartbeat_timeout, self._stall_counts[service])
        watchdog = Watchdog(process.pid, heartbeat_reader, detector)
        self._workers[service] = worker = _WorkerProcess(service, process, crash_count, watchdog)
        self._selector.register(process.stdout, selectors.EVENT_READ, worker)

    def _handle_status(self, worker: _WorkerProcess, status: WorkerStatus) -> None:
        if status.error:
            worker.error = status.error
            return
        worker.ready_at = time.monotonic()
        # An automatically assigned port must stay the same after a restart.
        if worker.service == "gateway":
            self.settings = replace(self.settings, port=status.ports[0])
        elif worker.service == "ingest":
            plaintext_count = len(self.settings.debugger_ports)
            self.settings = replace(
                self.settings,
                debugger_ports=status.ports[:plaintext_count],
                tls_ports=status.ports[plaintext_count:],
            )

    def _handle_exit(self, worker: _WorkerProcess) -> None:
        """Restart the exited `worker`. Raise if it failed at startup or crashes repeatedly."""
        worker.process.communicate()
        worker.watchdog.close()
        exit_code = worker.process.returncode
        cause = worker.error or (
            f"it was ended by {signal.Signals(-exit_code).name}"
            if exit_code < 0
            else f"it exited with {exit_code}"
        )
        if self.stop_requested:
            return
        if not self._started:
            raise (
                UserError(cause)
                if exit_code == 2
                else ServiceFailed(f"{worker.service} did not start: {cause}")
            )
        was_stable = worker.ready_at and time.monotonic() - worker.ready_at > _STABLE_UPTIME_SECONDS
        crash_count = 1 if was_stable else worker.crash_count + 1
        if crash_count > _MAX_CONSECUTIVE_CRASHES:
            raise ServiceFailed(f"{worker.service} keeps crashing, so the broker has stopped: {cause}")
        _print_message(f"restarting {worker.service}: {cause}")
        self._spawn_worker(worker.service, crash_count)


@contextlib.contextmanager
def run_supervisor(settings: Settings, heartbeat_timeout: float) -> Iterator[Supervisor]:
    """Start the services with `settings` and `heartbeat_timeout`, yield the supervisor, then stop them."""
    with contextlib.ExitStack() as stack:
        parent = None if len(tempfile.gettempdir().encode()) < _MAX_SOCKET_DIRECTORY_BYTES else "/tmp"
        runtime_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="tfdbg-", dir=parent))
        settings = replace(
            settings,
            control_endpoint=f"ipc://{runtime_directory}/control",
            history_endpoint=f"ipc://{runtime_directory}/history",
            policy_file=f"{runtime_directory}/policy.json",
        )
        if hasattr(os, "memfd_create"):
            settings = replace(settings, arena_fd=(arena := os.memfd_create("tfdbg-arena")))
            stack.callback(os.close, arena)
            os.ftruncate(arena, _ARENA_BYTES)
        supervisor = Supervisor(settings, runtime_directory, heartbeat_timeout)
        for signal_number in _STOP_SIGNALS:
            # Under nohup, a hang-up is meant to be ignored.
            if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:
                stack.callback(
                    signal.signal, signal_number, signal.signal(signal_number, supervisor.handle_stop_signal)
                )
        stack.callback(supervisor.stop)
        supervisor.start()
        yield supervisor


def _print_message(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may be closed
        print(f"tfdbg-broker: {text}", file=sys.stderr, flush=True)
