"""An open run's entries are stored while the program's thread is blocked."""

import gc
import multiprocessing
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

from tests.support.broker import Broker, wait_until
from tests.support.numpy_probe import NumpyProbe
from tfdbg_broker.analysis.explain import explain
from tfdbg_broker.store import open_store

# One import of PyTorch serves all three terminations.
TORCH_PROGRAM = """
import os, signal, sys
import torch
from tfdbg_broker.probe.torch import attach

for signal_number in (signal.SIGTERM, signal.SIGKILL, None):
    if not (pid := os.fork()):
        model = torch.nn.Linear(3, 1)
        with attach(sys.argv[1], model=model, label=f"killed by {signal_number}"):
            loss = model(torch.log(torch.tensor([[1.0, -2.0, 3.0]]))).sum()
            sys.stdin.buffer.raw.read(1)
            if signal_number:
                os.kill(os.getpid(), signal_number)
            os._exit(3)
    os.waitpid(pid, 0)
"""


def get_tensor_names(recording):
    return [entry.watch.tensor for entry in recording.entries(np.arange(recording.rows))]


def test_killed_program_retains_nan_of_open_run(broker, tmp_path):
    (script := tmp_path / "train.py").write_text(TORCH_PROGRAM)
    store = open_store(broker.store)

    def find_recording(label):
        matches = [recording for recording in store.recordings if recording.opened.label == label]
        return matches and "sum:0" in get_tensor_names(matches[0]) and matches[0].id

    with subprocess.Popen(
        [sys.executable, script, broker.address], stdin=subprocess.PIPE, bufsize=0
    ) as process:
        identifiers = []
        for cause in (signal.SIGTERM, signal.SIGKILL, None):
            identifiers.append(
                wait_until(lambda cause=cause: find_recording(f"killed by {cause}"), "entries")
            )
            process.stdin.write(b"\n")
    broker.wait_for_recordings()
    for recording in map(store.recording, identifiers):
        explanation = explain(recording)
        assert recording.status == "gone" and explanation.verdict != "clean"
        assert explanation.findings[0].op == "log" and "torch.log" in explanation.findings[0].source
        assert explanation.findings[0].elements[0].inputs == (-2.0,)


def test_flush_between_input_and_op_retains_input_value(broker):
    store = open_store(broker.store)
    with NumpyProbe(broker.address) as probe, probe.run():
        probe.observe_array("input", [1.0, -2.0])
        recording_id = wait_until(
            lambda: (last := store.recordings[-1:]) and last[0].status == "live" and last[0].id,
            "the recording",
        )
        wait_until(lambda: store.recording(recording_id).rows == 1, "the timer's flush")
        probe.observe_array("log", [0.0, np.nan], inputs=("input:0",))
    (finding,) = explain(store.recordings[-1]).findings
    assert (finding.tensor, finding.origin, finding.elements[0].inputs) == ("log:0", "op", (-2.0,))


def test_flush_callback_error_on_timer_thread_ends_only_recording(broker):
    threads = []

    def fail_in_callback():
        threads.append(threading.current_thread())
        raise ValueError("a fault in the adapter")

    with NumpyProbe(broker.address) as probe, probe.run():
        probe.recorder.set_periodic_flush(fail_in_callback)
        probe.observe_array("ones", np.ones(3))
        wait_until(lambda: threads and not threads[0].is_alive(), "the timer to stop")
        probe.observe_array("ones", np.ones(3))
    assert [notice.code for notice in broker.wait_for_recordings()[-1].notices] == ["probe-failed"]


def use_inherited_probe(probe):
    assert threading.active_count() == 1
    with probe.run():
        probe.observe_array("child", np.ones(3))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_has_no_timer_and_records_nothing(broker):
    with NumpyProbe(broker.address) as probe, probe.run():
        probe.observe_array("parent", np.ones(3))
        child = multiprocessing.get_context("fork").Process(target=use_inherited_probe, args=(probe,))
        child.start()
        child.join()
        probe.observe_array("after_fork", np.ones(3))
        store = open_store(broker.store)
        wait_until(
            lambda: [
                recording
                for recording in store.recordings
                if recording.status == "live" and recording.rows == 2
            ],
            "a flush",
        )
    assert child.exitcode == 0
    assert get_tensor_names(store.recordings[-1]) == ["parent:0", "after_fork:0"]


def test_large_values_are_released_during_run(tmp_path):
    with Broker(tmp_path, "--record") as broker, NumpyProbe(broker.address) as probe, probe.run():
        weight = np.ones(10 * 2**20, np.float32)
        reference = weakref.ref(weight)
        probe.observe_array("weight", weight)
        del weight
        probe.recorder.drain()
        wait_until(lambda: gc.collect(0) >= 0 and reference() is None, "the value to be released")
        assert open_store(broker.store).recordings[-1]["weight:0"][-1].sum() == 10 * 2**20
