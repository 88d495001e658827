"""A broker with real clients and a private disk, for the faults to act on."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections import Counter

import psutil

from tests.support.broker import TIMEOUT_SECONDS, Broker, wait_until
from tests.support.clients import TF1_PYTHON
from tests.support.verification import MARK, RECORD, TrainingClient, find_recordings, verify_store
from tfdbg_broker.store import open_store

_DISK_BYTES = 8 << 30
_MAX_CRASH_COUNT = 5  # consecutive crashes that the supervisor tolerates


class TemporaryDisk:
    """A tmpfs file system. Mounting it requires a private mount namespace."""

    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={_DISK_BYTES}", "store", directory], check=True)

    def fill(self, *, completely):
        size = psutil.disk_usage(str(self.directory)).used + (256 << 20)
        self._resize(size)
        with open(self.directory / "filler", "wb", buffering=0) as filler, contextlib.suppress(OSError):
            while completely or psutil.disk_usage(str(self.directory)).free > 50 << 20:
                filler.write(bytes(4 << 20))

    def free_space(self):
        (self.directory / "filler").unlink()
        self._resize(_DISK_BYTES)

    def unmount(self):
        subprocess.run(["umount", "--lazy", self.directory], check=True)

    def _resize(self, size):
        command = ["mount", "--options-mode", "ignore", "-o", f"remount,size={size}", self.directory]
        subprocess.run(command, check=True)


class FaultHarness:
    """`lag_seconds` is the age at which a stock client's values must survive a kill."""

    def __init__(self, stack, directory, kinds, rng, lag_seconds):
        self.rng, self.lag_seconds = rng, lag_seconds
        self.max_lag_seconds = 0.0
        self.disk = TemporaryDisk(directory / "disk")
        stack.callback(self.disk.unmount)
        self.broker = stack.enter_context(Broker(self.disk.directory, *RECORD))
        self.store = open_store(self.broker.store)
        self.debugger = self.broker.connect()
        self.clients = []
        for kind in kinds:
            python = TF1_PYTHON if kind == "stock-1.15" else sys.executable
            client = TrainingClient(kind.partition("-")[0], self.broker.address, directory, (python,))
            self.clients.append(stack.enter_context(client))
        self.stock = [client for client in self.clients if client.kind == "stock"]
        self._kills = Counter()
        self._allowed_failure_count = 0
        for client in self.clients:
            # Pass its first run, which may be empty and so have no graph.
            client.wait_until_stored(self.store)
        self.assert_recording_continues()

    def sleep_random_interval(self):
        time.sleep(self.rng.uniform(0, 0.4))

    def get_process(self, service):
        return psutil.Process(wait_until(lambda: self.broker.pids.get(service), f"{service} to start"))

    def kill(self, service):
        """Kill `service`, and wait until the supervisor starts its replacement, which may not be ready."""
        notice = f"restarting {service}"
        count = self.broker.output.count(notice)
        self.get_process(service).kill()
        self._kills[service] += 1
        self.broker.wait_for_output(notice, count + 1)

    def kill_all_processes(self):
        processes = [psutil.Process(self.broker.process.pid), *map(psutil.Process, self.broker.pids.values())]
        # Suspend all first, so that none reacts to the exit of another.
        for signal_number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                process.send_signal(signal_number)
        wait_until(lambda: not any(map(is_running, processes)), "the broker to die")

    def restart_broker(self):
        self.broker.stop()
        assert "Traceback" not in self.broker.output, self.broker.output
        self.broker.start()
        self.debugger = self.broker.connect()
        self._kills.clear()

    @property
    def can_kill_again(self):
        return max(self._kills.values(), default=0) < _MAX_CRASH_COUNT - 1

    @contextlib.contextmanager
    def expect_ingest_outage(self, lag_seconds):
        """Allow a stock client to fail one run, and to lose the last `lag_seconds` of data."""
        start_time = time.monotonic()
        self._allowed_failure_count += 1
        yield start_time
        for client in self.stock:
            client.wait_until_stored(self.store)
            client.outages.append(
                (start_time - lag_seconds, client.steps[client.get_stored_step(self.store)].began)
            )

    def pause_at_breakpoint(self):
        """Set a breakpoint, and return the stop and the step of each client."""
        self.debugger.break_at(MARK)
        stops = self.wait_for_stops("breakpoint")
        return stops, [int(stop.value) for stop in stops]

    def wait_for_stops(self, reason):
        stops = []
        for client in self.clients:
            (recording,) = find_recordings(self.store, client.kind)
            stops.append(self.debugger.wait(TIMEOUT_SECONDS, recording=recording.id))
            assert stops[-1].reason == reason, f"{client.kind} is at {stops[-1]}"
        return stops

    def resume_without_breakpoint(self, stops):
        self.debugger.clear(MARK)
        self.debugger.watch(MARK)
        for stop in stops:
            stop.resume()

    def set_pace(self, pace):
        for client in self.clients:
            client.set_pace(pace)

    def assert_recording_continues(self):
        """Assert that every client continues its recording, and that no run failed unexpectedly."""
        for client in self.clients:
            client.wait_until_stored(self.store)
            (recording,) = find_recordings(self.store, client.kind)
            assert not [notice for notice in recording.notices if notice.code == "no-graph"]
            assert recording.run(recording.run_count - 2).kind.graphs, f"{client.kind} has lost its graph"
            allowed = self._allowed_failure_count if client.kind == "stock" else 0
            assert len(client.failures) <= allowed, f"{client.kind} failed: {client.failures}"
        self._allowed_failure_count = sum(len(client.failures) for client in self.stock)

    def verify_after_kill(self, killed_at):
        for client in self.clients:
            _, incomplete_steps = verify_store(self.store, client, before=killed_at - self.lag_seconds)
            self.max_lag_seconds = max(
                [self.max_lag_seconds, *(killed_at - step.ended for step in incomplete_steps)]
            )


def is_running(process):
    try:
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or len(os.listdir(f"/proc/{process.pid}/task")) > 1
        )
    except (psutil.NoSuchProcess, FileNotFoundError):
        return False
