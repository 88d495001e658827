"""Decides when a service that sends no heartbeat is stalled, rather than slow."""

import contextlib
import os
import sys
import time
from typing import NamedTuple

import psutil

# A service that is not stopped may be in a long computation, so it gets this multiple of the timeout.
_ACTIVE_TIMEOUT_FACTOR = 3
_SAMPLE_INTERVAL_SECONDS = 0.1
_MAX_STEP_SECONDS = 0.5


class ActiveClock:
    """Measures time, less the periods in which this process was suspended or not scheduled."""

    def __init__(self) -> None:
        self._last_time = time.monotonic()
        self._seconds = 0.0

    def advance(self) -> float:
        """Return the seconds since construction. A long interval between two calls counts as a short one."""
        now = time.monotonic()
        self._seconds += min(now - self._last_time, _MAX_STEP_SECONDS)
        self._last_time = now
        return self._seconds


class ProcessActivity(NamedTuple):
    """A sample of the scheduler states and resource counters of a process."""

    states: frozenset[str]  # psutil's statuses of the process and its threads
    cpu_seconds: float
    storage_bytes: int  # read and written


def sample_activity(process: psutil.Process) -> ProcessActivity:
    """Return the scheduler states and resource counters of `process`."""
    states: set[str] = {process.status()}
    storage_bytes = 0
    if sys.platform == "linux":
        for thread in process.threads():
            with contextlib.suppress(psutil.NoSuchProcess):
                states.add(psutil.Process(thread.id).status())
        with contextlib.suppress(AttributeError, psutil.AccessDenied):  # a kernel without I/O accounting
            counters = process.io_counters()
            storage_bytes = counters.read_bytes + counters.write_bytes
    else:
        states.discard(psutil.STATUS_RUNNING)  # macOS also reports it for a process that is blocked
    times = process.cpu_times()
    return ProcessActivity(frozenset(states), times.user + times.system, storage_bytes)


class StallDetector:
    """Accumulates the time since a heartbeat in which a process was stopped, blocked or computing.

    Waiting for a CPU or for storage is excluded, because a restart would not make either faster.
    """

    def __init__(self, timeout: float, previous_stalls: int = 0) -> None:
        self._stopped_timeout = timeout
        # Doubling lets an operation that needs longer than the timeout finish after a restart.
        self._active_timeout: float = timeout * _ACTIVE_TIMEOUT_FACTOR * 2**previous_stalls
        self.reset()

    def reset(self) -> None:
        """Record progress, such as a heartbeat."""
        self._previous: ProcessActivity | None = None
        self._stopped_seconds = self._active_seconds = 0.0

    def add_sample(self, activity: ProcessActivity, elapsed: float) -> str | None:
        """Account for `elapsed` seconds that ended with `activity`. Return the reason if it is stalled."""
        previous, self._previous = self._previous, activity
        if previous is None:
            return None
        if psutil.STATUS_STOPPED in activity.states:
            self._stopped_seconds += elapsed
        else:
            self._stopped_seconds = 0.0
            if activity.storage_bytes > previous.storage_bytes:
                self._active_seconds = 0.0
            elif activity.states & {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP}:
                self._active_seconds += min(activity.cpu_seconds - previous.cpu_seconds, elapsed)
            elif psutil.STATUS_TRACING_STOP not in activity.states:  # a debugger is attached
                self._active_seconds += elapsed
        if self._stopped_seconds >= self._stopped_timeout:
            return f"it was stopped by a signal and sent no heartbeat for {self._stopped_timeout:g} s"
        if self._active_seconds >= self._active_timeout:
            return f"it sent no heartbeat for {self._active_timeout:g} s"
        return None


class Watchdog:
    """Reads the heartbeats of process `pid` from the non-blocking pipe `descriptor`, which it owns."""

    def __init__(self, pid: int, descriptor: int, detector: StallDetector) -> None:
        self._process = psutil.Process(pid)
        self._pipe = os.fdopen(descriptor, "rb", buffering=0)
        self._detector = detector
        self._clock = ActiveClock()
        self._sample_time = 0.0

    def detect_stall(self) -> str | None:
        """Return the reason if the process is stalled. Call it several times a second."""
        now = self._clock.advance()
        elapsed = now - self._sample_time
        if elapsed < _SAMPLE_INTERVAL_SECONDS:
            return None
        if self._pipe.read(65536):
            self._detector.reset()
            self._sample_time = now + _MAX_STEP_SECONDS  # a healthy process is never sampled
            return None
        self._sample_time = now
        try:
            return self._detector.add_sample(sample_activity(self._process), elapsed)
        except psutil.NoSuchProcess:
            return None

    def close(self) -> None:
        """Close the heartbeat pipe."""
        self._pipe.close()
