"""With `--health`, programs survive a store that cannot be written, and their recordings state the gap.

Each scenario mostly waits for a timeout, so all of them run concurrently.
"""

import contextlib
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support import wire
from tests.support.array_program import ArrayProgram, record_run
from tests.support.broker import Broker, wait_until
from tests.support.namespaces import AS_OWN_ROOT, require_namespaces
from tfdbg_broker.ingest.history_client import MAX_UNACKED_BYTES
from tfdbg_broker.probe.core import Endpoint, Recorder
from tfdbg_broker.store import open_store

OPTIONS = ("--health", "--heartbeat-timeout", "3600")
STOCK_RUN_COUNT = 5


@contextlib.contextmanager
def suspend_history(broker):
    history = psutil.Process(broker.pids["history"])
    history.suspend()
    try:
        yield
    finally:
        history.resume()


def execute_stock_run(broker, step):
    with wire.EventStream(broker.address) as stream:
        if step == 0:
            stream.send_and_read_reply(wire.build_graph_event("y"))
        stream.send_and_read_reply(wire.build_run_event(step))
        stream.send(wire.build_floats_event("y", step))
        stream.finish()


def count_missed_runs(recording):
    return sum(notice.count for notice in recording.notices if notice.code == "runs-missed")


def find_recording(store, label):
    return next(
        (recording for recording in open_store(store).recordings if recording.opened.label == label), None
    )


def wait_for_first_run(store, label):
    wait_until(lambda: (recording := find_recording(store, label)) and recording.run_count, "the first run")


def run_with_moved_store(directory):
    with (
        Broker(directory, *OPTIONS) as broker,
        ArrayProgram(broker.address, "exits") as exiting,
        ArrayProgram(broker.address, "continues") as continuing,
    ):
        debugger = broker.connect()
        execute_stock_run(broker, 0)
        for program, label in ((exiting, "exits"), (continuing, "continues")):
            program.execute_runs(1)
            wait_for_first_run(broker.store, label)
        moved = broker.store.rename(directory / "moved")
        continuing.execute_runs(1)
        wait_until(lambda: debugger.state.disk, "the write to fail")
        for program in (exiting, continuing):
            program.wait_for_disk_interrupt()
            program.start_runs(5)
        for step in range(1, 6):
            execute_stock_run(broker, step)
        for program in (exiting, continuing):
            program.stderr.wait_for("continues unrecorded")
            program.wait_for_runs()
            program.execute_runs(3)
        exiting.wait_for_exit()
        moved.rename(broker.store)
        continuing.stderr.wait_for("resumes")
        continuing.execute_runs(2)
        continuing.wait_for_exit()
        execute_stock_run(broker, 6)
    return open_store(broker.store), exiting


def run_with_full_disk(directory):
    script = 'mount -t tmpfs -o size=64m store "$0" && exec "$@"'
    prefix = (*AS_OWN_ROOT, "--mount", "sh", "-c", script, str(directory))
    with Broker(directory, *OPTIONS, prefix=prefix) as broker, ArrayProgram(broker.address) as program:
        debugger, mounted = broker.connect(), Path(f"/proc/{broker.process.pid}/root{directory}")
        program.execute_runs(2)
        (mounted / "filler").write_bytes(bytes(56 << 20))
        wait_until(lambda: debugger.state.disk, "the disk to be reported")
        program.wait_for_disk_interrupt()
        program.execute_runs(50)
        program.wait_for_exit()
        shutil.copytree(mounted / "store", directory / "copy", symlinks=True)
    return open_store(directory / "copy"), program


def run_with_stopped_history(directory):
    with Broker(directory, *OPTIONS) as broker, ArrayProgram(broker.address) as program:
        program.execute_runs(1)
        wait_for_first_run(broker.store, "program")
        debugger = broker.connect()
        execute_stock_run(broker, 0)
        filler = Recorder(Endpoint.parse(broker.address), "torch", "filler")
        debugger.watch(recording=wait_until(lambda: find_recording(broker.store, "filler"), "the filler").id)
        wait_until(lambda: filler.plan.is_lossless, "the watch to reach the filler")
        with suspend_history(broker):
            for _ in range(4):
                record_run(filler, element_count=MAX_UNACKED_BYTES // 16)
            wait_until(lambda: debugger.state.counters.backlog_bytes >= MAX_UNACKED_BYTES, "ingest to fill")
            for step in range(1, STOCK_RUN_COUNT):
                execute_stock_run(broker, step)
            program.stderr.wait_for("continues unrecorded")
            program.execute_runs(3)
            program.wait_for_exit()
        filler.close()
    return open_store(broker.store), program


def run_with_record_option(directory):
    """Hold a `--record` program until a `--health` program on the same broker has timed out."""
    with (
        Broker(directory, *OPTIONS) as broker,
        ArrayProgram(broker.address, "values") as lossless,
        ArrayProgram(broker.address, "health") as bounded,
    ):
        for program, label in ((lossless, "values"), (bounded, "health")):
            program.execute_runs(1)
            wait_for_first_run(broker.store, label)
        broker.connect().watch(recording=find_recording(broker.store, "values").id)
        with suspend_history(broker):
            lossless.execute_runs(3)
            lossless.process.stdin.close()
            lossless.stderr.wait_for("to catch up")
            bounded.execute_runs(3)
            bounded.wait_for_exit()
            was_waiting = lossless.process.poll() is None
        lossless.wait_for_exit()
    return open_store(broker.store), bounded, was_waiting


@pytest.fixture(scope="module")
def scenarios():
    require_namespaces()
    with tempfile.TemporaryDirectory() as parent, ThreadPoolExecutor(4) as executor:

        def submit(scenario):
            return executor.submit(scenario, Path(tempfile.mkdtemp(dir=parent)))

        yield {
            "moved": submit(run_with_moved_store),
            "full": submit(run_with_full_disk),
            "stopped": submit(run_with_stopped_history),
            "record": submit(run_with_record_option),
        }


def test_programs_survive_moved_store_and_recording_resumes(scenarios):
    store, exiting = scenarios["moved"].result()
    exited, continued = store.recording("exits"), store.recording("continues")
    assert exiting.stderr.text.count("paused") <= 1
    assert (exited.status, continued.status) == ("finished", "finished")
    assert (count_missed_runs(exited), exited["x:0"].health["mean"].tolist()) == (8, [0])
    assert (count_missed_runs(continued), continued["x:0"].health["mean"].tolist()) == (8, [0, 1, 10, 11])
    (stock,) = [recording for recording in store.recordings if recording.opened.client == "stock"]
    assert (count_missed_runs(stock), stock["y:0"].health["mean"].tolist()) == (5, [0, 6])


def test_program_survives_full_disk_with_one_wait(scenarios):
    store, program = scenarios["full"].result()
    (recording,) = store.recordings
    assert program.stderr.text.count("because its store cannot be written") == 1
    assert (recording.status, count_missed_runs(recording), len(recording["x:0"])) == ("finished", 50, 2)


def test_programs_survive_suspended_history_that_fills_ingest(scenarios):
    store, program = scenarios["stopped"].result()
    probed = store.recording("program")
    (stock,) = [recording for recording in store.recordings if recording.opened.client == "stock"]
    assert (probed.status, count_missed_runs(probed), len(probed["x:0"])) == ("finished", 3, 1)
    assert "has not stored the end of this recording yet" in program.stderr.text
    assert (count_missed_runs(stock), stock["y:0"].health["mean"].tolist()) == (STOCK_RUN_COUNT - 1, [0])


def test_only_a_program_whose_values_were_requested_waits_at_exit(scenarios):
    store, bounded, was_waiting = scenarios["record"].result()
    assert was_waiting
    assert "did not catch up" in bounded.stderr.text
    for recording in store.recordings:  # ingest had buffered every run
        assert (recording.status, count_missed_runs(recording), len(recording["x:0"])) == ("finished", 0, 4)
