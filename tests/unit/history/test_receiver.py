"""History, driven by the messages that ingest sends, on a store that grows, runs out of space and moves."""

import errno
import gc
import operator
import os
import select
import shutil
import threading
import time
import tracemalloc

import pytest

from tests.unit.store.model import CLOSED, ID, OPENED, build_entry, build_run_events, write_batches
from tfdbg_broker.analysis.checks import CHECKS
from tfdbg_broker.bus.channel import IncomingMessage
from tfdbg_broker.common.settings import Settings
from tfdbg_broker.history import receiver
from tfdbg_broker.history.check_runner import CHECK_TIMEOUT_SECONDS, CheckRunner
from tfdbg_broker.proto.bus import (
    CommitAck,
    IngestHeartbeat,
    ResendRequest,
    ResumeRequest,
    ResumeResponse,
    RunCheckRequest,
    RunCheckResponse,
    Segment,
)
from tfdbg_broker.proto.events import (
    GraphPart,
    Node,
    Process,
    RecordingClosed,
    RecordingOpened,
    RunKind,
    RunStarted,
)
from tfdbg_broker.store import open_store
from tfdbg_broker.store.io.local_storage import LocalStorage
from tfdbg_broker.store.writer import transaction
from tfdbg_broker.store.writer.store_setup import create_store, lock_store

TIMEOUT_SECONDS = 60
GRAPH = GraphPart("graph", [Node(f"node{index}", "Op") for index in range(300)])


class IngestDriver:
    """Retains each segment and check request until it is confirmed, and resends them, as ingest does."""

    def __init__(self, path, *, uses_threads=False):
        self.now = 0.0
        self.check_runner = CheckRunner(str(path)) if uses_threads else CheckRunner(str(path), operator.call)
        self.history = receiver.SegmentReceiver(
            Settings(store=str(path)),
            self.check_runner,
            self.receive_reply,
            lambda commit: None,
            lambda: self.now,
        )
        self.pending, self.sequence, self.must_resend, self.ack = [], 0, False, None
        self.pending_checks, self.check_results = {}, {}  # by the sequence number of the run's segment

    def close(self):
        self.check_runner.close()
        self.history.close()

    def receive_reply(self, message, peer):
        if isinstance(message, CommitAck):
            self.ack = message
            self.pending = [segment for segment in self.pending if segment.sequence > message.sequence]
        elif isinstance(message, ResumeResponse):
            self.resumable = {client.recording: client for client in message.recordings}
        elif isinstance(message, RunCheckResponse):
            self.pending_checks.pop(message.id, None)
            self.check_results[message.id] = message.triggered
        self.must_resend |= isinstance(message, ResendRequest)

    def send_message(self, message):
        self.history.receive(IncomingMessage(message=message, frames=[], peer=b"ingest"))
        self.history.run_due_tasks()  # starts a check
        self.history.run_due_tasks()  # collects it, if the worker is synchronous

    def request_resume(self, pids=()):
        self.send_message(ResumeRequest("epoch-2", list(pids)))
        return self

    def send_events(self, events, recording=ID, check_run=None, first_row=None):
        self.sequence = sequence = self.sequence + 1
        segment = Segment("epoch-2", sequence, recording, 0, list(events), [], True, first_row)
        self.pending.append(segment)
        self.send_message(segment)
        if check_run is not None:
            request = RunCheckRequest("epoch-2", sequence, sequence, recording, check_run, ("harm",))
            self.pending_checks[sequence] = request
            self.send_message(request)

    def send_heartbeat(self, live=(ID,)):
        acked_sequence, checks = self.sequence - len(self.pending), list(self.pending_checks.values())
        self.send_message(IngestHeartbeat("epoch-2", 0, acked_sequence, self.sequence, list(live), checks))
        if self.must_resend:
            self.must_resend = False
            for segment in self.pending:
                self.send_message(segment)
        return self.ack

    def wait_for_check(self, sequence):
        while sequence not in self.check_results:
            assert select.select([self.check_runner.wakeup_fd], [], [], TIMEOUT_SECONDS)[0]
            self.history.run_due_tasks()
        return self.check_results[sequence]


@pytest.fixture
def driver(path, monkeypatch):
    monkeypatch.setattr(receiver, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(receiver.health, "load_kernels", lambda: None)
    driver = IngestDriver(path)
    yield driver
    driver.close()


def create_run(run):
    return build_run_events(run, [build_entry("x:0", run, float(run))])


def raise_no_space(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("has_pending_run", [True, False])
def test_moved_store_is_reported_and_recording_resumes(driver, path, has_pending_run):
    driver.request_resume().send_events([OPENED, *create_run(0)])
    moved_path = path.rename(path.with_name("moved"))
    if has_pending_run:
        driver.send_events(create_run(1))
    for _ in range(3):
        ack = driver.send_heartbeat()
        assert ack.stalled and "moved or deleted" in ack.disk and not ack.write_errors
    assert not path.exists()
    path.symlink_to(moved_path)
    ack = driver.send_heartbeat()
    assert (ack.stalled, ack.disk, driver.pending) == (False, None, [])
    driver.send_events([*create_run(1 + has_pending_run), CLOSED])
    assert open_store(path).recording()["x"][:].tolist() == list(range(2 + has_pending_run))


def test_history_starts_and_responds_without_its_store(path, monkeypatch):
    monkeypatch.setattr(receiver, "_RETRY_SECONDS", 0)
    write_batches(path, [[OPENED]])
    moved_path = path.rename(path.with_name("moved"))
    driver = IngestDriver(path).request_resume()
    assert driver.resumable == {} and driver.send_heartbeat(live=()).stalled
    moved_path.rename(path)
    with lock_store(path):
        assert not driver.send_heartbeat(live=()).stalled
        assert open_store(path).recording().status == "interrupted"
    driver.close()


def test_replaced_store_gets_no_placeholder_runs(driver, path):
    driver.request_resume().send_events([OPENED, *create_run(0)])
    shutil.rmtree(path)
    create_store(path)
    driver.send_events(create_run(1))
    assert "no longer in the store" in driver.send_heartbeat().write_errors[ID]
    driver.send_events([OPENED, *create_run(0), CLOSED], "next")
    assert [recording.id for recording in open_store(path).recordings] == ["next"]
    assert not driver.ack.stalled


def test_full_disk_is_reported_and_loses_no_segment(driver, path, monkeypatch):
    driver.request_resume().send_events([OPENED, *create_run(0)])
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", raise_no_space)
        for run in (1, 2):
            driver.send_events(create_run(run))
            ack = driver.send_heartbeat()
            assert ack.stalled and "No space left" in ack.disk and ack.sequence == 1
    assert not driver.send_heartbeat().stalled
    assert open_store(path).recording()["x"][:].tolist() == [0, 1, 2]


def test_finalization_is_retried_after_a_full_disk(driver, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(transaction.Transaction, "finalize", raise_no_space)
        driver.request_resume().send_events([OPENED, *create_run(0), CLOSED])
    assert driver.ack.stalled and not driver.send_heartbeat(live=()).stalled
    recording = open_store(path).recording()
    assert (recording.status, recording.manifest.sealed, recording.has_writer()) == ("finished", True, False)


def test_failed_check_adds_a_notice_and_recording_continues(driver, path, monkeypatch):
    def check_run(recording, run):
        return run == 1 or [][run]

    monkeypatch.setitem(CHECKS, "harm", check_run)
    driver.request_resume().send_events([OPENED, *create_run(0)], check_run=0)
    assert [notice.code for notice in open_store(path).recording().notices] == ["harm-analysis-failed"]
    driver.send_events(create_run(1), check_run=1)
    driver.send_events([*create_run(2), CLOSED], check_run=2)
    assert (driver.ack.sequence, driver.ack.stalled) == (3, False)
    assert driver.check_results == {1: (), 2: ("harm",), 3: ()}
    recording = open_store(path).recording()
    [notice] = recording.notices
    assert notice.count == 2 and "run 2 (IndexError" in notice.text and "did not pause" in notice.text
    assert (recording.status, recording["x"][:].tolist()) == ("finished", [0, 1, 2])
    assert not recording.has_writer()


@pytest.fixture
def blocking_driver(path, monkeypatch):
    """Yield a driver with real worker threads. The check of recording ID blocks until `release` is set."""
    monkeypatch.setattr(receiver.health, "load_kernels", lambda: None)
    driver = IngestDriver(path, uses_threads=True).request_resume()
    driver.release, driver.checked = threading.Event(), []

    def check_run(recording, run):
        driver.checked.append((recording.id, run))
        return recording.id != ID or driver.release.wait(TIMEOUT_SECONDS)

    monkeypatch.setitem(CHECKS, "harm", check_run)
    yield driver
    driver.release.set()
    driver.close()


def test_slow_check_delays_no_commit_and_no_other_check(blocking_driver):
    driver = blocking_driver
    driver.send_events([OPENED, *create_run(0)], check_run=0)
    driver.send_events([OPENED, *create_run(0)], "other", check_run=0)
    assert driver.wait_for_check(2) == ("harm",)
    driver.send_events(create_run(1))
    assert driver.send_heartbeat().sequence == 3 and list(driver.pending_checks) == [1]
    driver.release.set()
    assert driver.wait_for_check(1) == ("harm",)
    assert sorted(driver.checked) == [(ID, 0), ("other", 0)]


def test_hung_check_times_out_with_a_notice(blocking_driver, path):
    driver = blocking_driver
    driver.send_events([OPENED, *create_run(0)], check_run=0)
    driver.now += CHECK_TIMEOUT_SECONDS
    driver.send_heartbeat()
    assert driver.check_results == {1: ()}
    assert "did not finish in 300 s" in open_store(path).recording().notices[0].text
    driver.send_events(create_run(1), check_run=1)
    assert driver.check_results == {1: (), 2: ()}
    [notice] = open_store(path).recording().notices
    assert notice.count == 2 and "run 0 timed out and is still running" in notice.text


def test_lost_check_response_is_resent_without_a_second_check(driver, monkeypatch):
    checked_runs = []
    monkeypatch.setitem(CHECKS, "harm", lambda recording, run: checked_runs.append(run) or True)
    driver.request_resume().send_events([OPENED, *create_run(0)], check_run=0)
    driver.check_results = {}
    driver.pending_checks[1] = RunCheckRequest("epoch-2", 1, 1, ID, 0, ("harm",))
    driver.send_heartbeat()
    assert (driver.check_results, checked_runs) == ({1: ("harm",)}, [0])


def test_check_waits_until_its_run_is_stored(driver, monkeypatch):
    monkeypatch.setitem(CHECKS, "harm", lambda recording, run: recording.run_count > run)
    driver.request_resume().send_events([OPENED, *create_run(0)])
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", raise_no_space)
        driver.send_events(create_run(1), check_run=1)
        assert driver.send_heartbeat().stalled and not driver.check_results
    driver.send_heartbeat()
    assert driver.check_results == {2: ("harm",)}


def test_first_row_mismatch_is_a_write_error(driver, path):
    driver.request_resume().send_events([OPENED, *create_run(0)], first_row=0)
    driver.send_events(create_run(1), first_row=1)
    driver.send_events(create_run(2), first_row=3, check_run=2)
    assert "row_count=2" in driver.ack.write_errors[ID] and "first_row=3" in driver.ack.write_errors[ID]
    assert driver.check_results == {3: ()}
    assert open_store(path).recording()["x"][:].tolist() == [0, 1]


def test_resume_state_has_counts_graphs_and_kinds_by_recency(driver, path):
    train, evaluate = RunKind(("graph",), phase="train"), RunKind(("graph",), phase="evaluate")
    runs = [
        [RunStarted(run, 0.0, kind), *create_run(run)[1:]]
        for run, kind in enumerate([train, evaluate, train])
    ]
    write_batches(path, [[OPENED, GRAPH], *runs])
    state = driver.request_resume().resumable[ID]
    assert (state.opened, state.position.sequence, state.run_count, state.row_count) == (OPENED, 4, 3, 3)
    assert (state.kinds, state.graphs) == ([evaluate, train], [GRAPH])


def test_resume_loads_only_graphs_of_clients_that_may_reconnect(driver, path, monkeypatch):
    now, live_processes, dead_processes = time.time(), (Process(1, 0.0),), (Process(2, 0.0),)
    clients = {
        "import": ("import", (), "finished", now),
        "exited": ("stock", dead_processes, "interrupted", now),
        "finished-probe": ("torch", live_processes, "finished", now - 3600),
        "keep-local": ("stock", live_processes, "interrupted", 0.0),
        "keep-remote": ("torch", (), "interrupted", now - 3600),
        "keep-just-failed": ("torch", live_processes, "failed", now),
        **{f"remote-{index:02}": ("stock", (), "finished", float(index)) for index in range(20)},
    }
    for name, (client, processes, outcome, end_time) in clients.items():
        opened = RecordingOpened(name, client, 0.0, processes=processes)
        write_batches(path, [[opened, GRAPH, RecordingClosed(outcome, end_time)]], recording=name)
    keys, read_file = [], LocalStorage.read
    monkeypatch.setattr(
        LocalStorage, "read", lambda *arguments: keys.append(arguments[1]) or read_file(*arguments)
    )
    driver.request_resume(pids=[1])
    expected = {name for name in clients if name.startswith("keep") or name >= "remote-05"}
    assert set(driver.resumable) == {key.split("/")[1] for key in keys if "/graphs/" in key} == expected


def test_memory_is_bounded_over_successive_probes(driver, monkeypatch):
    def record_probes(indices):
        for index in indices:
            driver.send_events([OPENED, GRAPH, *create_run(0)], f"probe-{index}", check_run=0)
            driver.send_heartbeat(live=[f"probe-{index}"])
            driver.send_events([CLOSED], f"probe-{index}")
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    monkeypatch.setitem(CHECKS, "harm", lambda recording, run: not recording.graph.nodes)
    driver.request_resume()
    record_probes(range(2))
    tracemalloc.start()
    try:
        before, after = record_probes(range(2, 7)), record_probes(range(7, 27))
    finally:
        tracemalloc.stop()
    assert after - before < 20 * 10_000  # one graph takes ten times that
    assert driver.ack.sequence == 54
