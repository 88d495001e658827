"""Runs run-level checks in worker threads, so that a slow or failing check delays no commit.

Each recording has at most one check in progress, and checks of different recordings run concurrently. Workers
only read committed snapshots. All other state belongs to the thread that calls `CheckRunner`.
"""

import contextlib
import logging
import socket
import threading
import traceback
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from tfdbg_broker.analysis.checks import run_check
from tfdbg_broker.proto.bus import RunCheckRequest
from tfdbg_broker.proto.events import Notice
from tfdbg_broker.store import Recording, open_store

CHECK_TIMEOUT_SECONDS = 300.0  # a client waits for each check, so one that hangs has to count as failed

log = logging.getLogger(__name__)


@dataclass
class CompletedCheck:
    """The outcome of one request."""

    request: RunCheckRequest
    triggered: tuple[str, ...] = ()
    notices: list[Notice] = field(default_factory=list)  # one for each check that failed
    error_location: str = ""  # "file:line" of the last exception


@dataclass
class _CheckJob:
    """One request in a worker thread, which assigns `snapshot` first and `outcome` last."""

    request: RunCheckRequest
    deadline: float
    snapshot: Recording | None
    outcome: CompletedCheck | None = None
    is_abandoned: bool = False  # it has timed out, so its outcome is ignored


def _start_daemon_thread(function: Callable[[], None]) -> None:
    threading.Thread(target=function, name="run-check", daemon=True).start()


class CheckRunner:
    """Runs checks on the store at `path`. `start_worker` calls a function without blocking the caller."""

    def __init__(
        self, path: str, start_worker: Callable[[Callable[[], None]], None] = _start_daemon_thread
    ) -> None:
        self._path = path
        self._start_worker = start_worker
        self._queued: list[RunCheckRequest] = []
        self._jobs: dict[str, _CheckJob] = {}  # by recording id
        self._snapshots: dict[str, Recording] = {}  # by recording id; refreshing is cheaper than loading
        self._last_logged_recording: str | None = None  # a check that fails on every run is logged once
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)

    @property
    def wakeup_fd(self) -> int | None:
        """A descriptor that becomes readable when a worker finishes, or None if no worker is running."""
        return self._wakeup_reader.fileno() if self._jobs else None

    def submit_request(self, request: RunCheckRequest) -> None:
        """Queue `request`, unless it is queued or in progress already."""
        job = self._jobs.get(request.recording)
        if request not in self._queued and (job is None or job.request != request):
            self._queued.append(request)

    def poll_checks(self, stored_sequence: int, now: float) -> list[CompletedCheck]:
        """Return the checks that have completed or timed out at the monotonic time `now`, without blocking.

        It also starts the queued requests whose segments are stored, according to `stored_sequence`.
        """
        completed = self._collect_outcomes(now) if self._jobs else []
        for request in [request for request in self._queued if request.sequence <= stored_sequence]:
            job = self._jobs.get(request.recording)
            if job is None:
                self._queued.remove(request)
                self._start_job(request, now)
            elif job.is_abandoned:
                self._queued.remove(request)
                cause = f"the check of run {job.request.run} timed out and is still running"
                completed.append(_build_failure(request, cause))
        for outcome in completed:
            self._log_failures(outcome)
        return completed

    def retain_snapshots(self, recordings: Container[str]) -> None:
        """Free the cached snapshots of all but `recordings`."""
        for recording in [recording for recording in self._snapshots if recording not in recordings]:
            del self._snapshots[recording]

    def discard_requests(self) -> None:
        """Discard all requests. Workers that are running finish unobserved."""
        self._queued, self._jobs, self._snapshots = [], {}, {}

    def close(self) -> None:
        """Discard all requests, and close the wakeup sockets."""
        self.discard_requests()
        self._wakeup_writer.close()
        self._wakeup_reader.close()

    def _collect_outcomes(self, now: float) -> list[CompletedCheck]:
        with contextlib.suppress(BlockingIOError):
            self._wakeup_reader.recv(4096)
        completed = []
        for recording, job in list(self._jobs.items()):
            if job.outcome is not None:
                del self._jobs[recording]
                if job.snapshot is not None:
                    self._snapshots[recording] = job.snapshot
                if not job.is_abandoned:
                    completed.append(job.outcome)
            elif now >= job.deadline and not job.is_abandoned:
                job.is_abandoned = True
                cause = f"it did not finish in {CHECK_TIMEOUT_SECONDS:.0f} s"
                completed.append(_build_failure(job.request, cause))
        return completed

    def _start_job(self, request: RunCheckRequest, now: float) -> None:
        job = _CheckJob(request, now + CHECK_TIMEOUT_SECONDS, self._snapshots.pop(request.recording, None))
        self._jobs[request.recording] = job
        try:
            self._start_worker(lambda: self._run_job(job))
        except RuntimeError as error:  # the process has reached its thread limit
            job.outcome = _build_failure(request, str(error))

    def _run_job(self, job: _CheckJob) -> None:
        """Run the checks of `job`, and wake the polling thread. This runs in a worker thread."""
        request, outcome = job.request, CompletedCheck(job.request)
        for name in request.checks:
            try:
                if job.snapshot is None:
                    job.snapshot = open_store(self._path).recording(request.recording)
                else:
                    job.snapshot = job.snapshot.refreshed()
                if run_check(name, job.snapshot, request.run).triggered:
                    outcome.triggered += (name,)
            except Exception as error:
                cause = f"{type(error).__name__}: {str(error)[:200]}"
                outcome.notices.append(_build_failure_notice(name, request.run, cause))
                frame = traceback.extract_tb(error.__traceback__)[-1]
                outcome.error_location = f"{frame.filename}:{frame.lineno}"
        job.outcome = outcome
        with contextlib.suppress(OSError):  # the socket is full, so a wakeup is pending, or it is closed
            self._wakeup_writer.send(b"\0")

    def _log_failures(self, outcome: CompletedCheck) -> None:
        recording = outcome.request.recording
        if outcome.notices and recording != self._last_logged_recording:
            self._last_logged_recording = recording
            location = f" Raised at {outcome.error_location}." if outcome.error_location else ""
            log.warning("recording %s: %s%s", recording, outcome.notices[-1].text, location)


def _build_failure(request: RunCheckRequest, cause: str) -> CompletedCheck:
    """Return the outcome in which every check of `request` failed because of `cause`."""
    notices = [_build_failure_notice(name, request.run, cause) for name in request.checks]
    return CompletedCheck(request, notices=notices)


def _build_failure_notice(check: str, run: int, cause: str) -> Notice:
    return Notice(
        f"{check}-analysis-failed",
        f"The {check} analysis failed on run {run} ({cause}). That run may have met the condition "
        f"`{check}`, and the program did not pause. `--break-on bad` needs no analysis.",
    )
