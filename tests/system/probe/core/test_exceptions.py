"""Exceptions are stored with their run, op and stack, and decide the recording's status."""

import contextlib
import gc
import traceback
import weakref

import numpy as np
import pytest

from tests.support.numpy_probe import NumpyProbe
from tests.support.recordings import get_last_recording
from tfdbg_broker.analysis.explain import explain
from tfdbg_broker.probe.core import capture_stack, diagnostics, exceptions
from tfdbg_broker.proto.events import Node, OpInput


def divide_by_zero():
    return 1 / 0


@pytest.mark.parametrize("marks_runs", [True, False])
def test_exception_leaving_block_fails_recording(broker, marks_runs):
    with (
        pytest.raises(ZeroDivisionError) as caught,
        NumpyProbe(broker.address) as probe,
        probe.run() if marks_runs else contextlib.nullcontext(),
    ):
        probe.observe_array("ones", np.ones(3))
        divide_by_zero()
    recording = get_last_recording(broker)
    exception = recording.exception
    assert (recording.status, recording.rows, len(recording.exceptions)) == ("failed", 1, 1)
    assert (exception.type, exception.message, exception.run) == ("ZeroDivisionError", "division by zero", 0)
    assert [run.complete for run in recording.runs] == [False]
    expected = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(caught.tb)]
    assert [(frame.file, frame.line) for frame in exception.frames[-2:]] == expected
    assert exception.traceback.endswith("ZeroDivisionError: division by zero\n")
    assert "return 1 / 0" in exception.traceback and "probe.py" not in exception.traceback
    assert recording.sources[__file__][exception.frames[-1].line - 1].strip() == "return 1 / 0"


def test_exception_between_runs_has_no_run(broker):
    with pytest.raises(ZeroDivisionError), NumpyProbe(broker.address) as probe:
        with probe.run():
            probe.observe_array("ones", np.ones(3))
        divide_by_zero()
    recording = get_last_recording(broker)
    assert (recording.status, recording.exception.run, recording.run_count) == ("failed", None, 1)


def test_caught_exceptions_are_stored_without_retaining_objects(broker):
    references = []

    def run_step():
        activation = np.ones(3)
        references.append(weakref.ref(activation))
        raise MemoryError("the same text in each run")

    with NumpyProbe(broker.address) as probe:
        for _ in range(3):
            with contextlib.suppress(MemoryError), probe.run():
                run_step()
            gc.collect(0)
            assert references[-1]() is None
        with probe.run():
            pass
    recording = get_last_recording(broker)
    assert (recording.status, recording.exception) == ("finished", None)
    assert [exception.run for exception in recording.exceptions] == [0, 1, 2]


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, StopIteration, SystemExit, GeneratorExit])
def test_control_flow_exceptions_are_not_failures(broker, error_type):
    with pytest.raises(error_type), NumpyProbe(broker.address) as probe, probe.run():
        probe.observe_array("ones", np.ones(3))
        raise error_type
    recording = get_last_recording(broker)
    assert recording.status != "failed" and not recording.exceptions
    assert recording.runs[0].complete == (error_type in (StopIteration, SystemExit))


@pytest.mark.parametrize("marks_runs", [True, False])
def test_system_exit_finishes_run_and_recording(broker, marks_runs):
    with (
        pytest.raises(SystemExit),
        NumpyProbe(broker.address) as probe,
        probe.run() if marks_runs else contextlib.nullcontext(),
    ):
        probe.observe_array("loss", np.nan)
        probe.recorder.add_result("loss:0")
        raise SystemExit(1)
    recording = get_last_recording(broker)
    assert (recording.status, recording.runs[0].complete) == ("finished", True)
    assert explain(recording).verdict == "harm"


def run_failing_op(probe, call_stack):
    probe.recorder.add_op(Node("matmul", "matmul"), call_stack)
    probe.recorder.add_failed_op(ValueError("shapes differ"), "matmul", "matmul", (), call_stack)


@pytest.mark.parametrize(
    ("continuation", "is_stored"),
    [("end", True), ("next_batch", True), ("evaluation", True), ("backward", False), ("fallback", False)],
)
def test_caught_op_error_is_stored_only_if_it_aborts_the_step(broker, continuation, is_stored):
    with NumpyProbe(broker.address) as probe:
        for step in range(2 if continuation == "next_batch" else 1):
            probe.observe_array(f"input_{step}", np.ones(3), op="input")
            if step == 0:
                run_failing_op(probe, call_stack := capture_stack())
        if continuation == "fallback":
            probe.recorder.add_op(Node("slow_matmul", "slow_matmul"), call_stack)
        elif continuation != "end":
            probe.observe_array("sum", 3.0, role="op" if continuation == "evaluation" else "gradient")
    recording = get_last_recording(broker)
    assert (recording.status, recording.exception) == ("finished", None)
    stored = [(item.type, item.message, item.run, item.node) for item in recording.exceptions]
    assert stored == [("ValueError", "shapes differ", 0, "matmul")] * is_stored
    assert all("run_failing_op(probe" in exception.traceback for exception in recording.exceptions)


@pytest.mark.parametrize("ending", ["close", "cancel", "exception"])
def test_closing_notice_is_added_unless_cancelled_or_superseded(broker, ending):
    with contextlib.suppress(ValueError), NumpyProbe(broker.address) as probe:
        probe.recorder.set_closing_notice("unfinished", "Training did not finish.")
        if ending == "cancel":
            probe.recorder.set_closing_notice("unfinished", None)
        elif ending == "exception":
            raise ValueError
    assert [notice.code for notice in get_last_recording(broker).notices] == ["unfinished"] * (
        ending == "close"
    )


def test_only_chained_exception_names_failed_op(broker):
    inputs = (OpInput("ids:0", "int64", (2,)),)
    for is_chained in (True, False):
        with pytest.raises(RuntimeError), NumpyProbe(broker.address) as probe, probe.run():
            probe.observe_array("ids", [0, 99])
            try:
                raise IndexError("index 99 is out of range")
            except IndexError as error:
                probe.recorder.add_failed_op(error, "ids", "embedding", inputs, capture_stack())
                if is_chained:
                    raise RuntimeError("the layer failed") from None
            raise RuntimeError("an unrelated failure")
        exception = get_last_recording(broker).exception
        expected = ("embedding", inputs) if is_chained else (None, ())
        assert (exception.type, exception.op, exception.inputs) == ("RuntimeError", *expected)


def test_oversized_or_unprintable_exception_is_truncated(broker):
    class UnprintableError(Exception):
        def __str__(self):
            raise ValueError

    def raise_at_depth(depth):
        if depth:
            raise_at_depth(depth - 1)
        raise ValueError("start \udcff" + "x" * 10**7 + " end")

    with pytest.raises(ValueError), NumpyProbe(broker.address) as probe:
        with contextlib.suppress(UnprintableError), probe.run():
            raise UnprintableError
        with probe.run():
            raise_at_depth(400)
    unprintable, huge = get_last_recording(broker).exceptions
    assert unprintable.type == "UnprintableError"
    assert huge.message.startswith("start \\udcff") and huge.message.endswith(" end")
    assert len(huge.message) <= exceptions.MAX_MESSAGE_CHARS
    assert len(huge.traceback) <= exceptions.MAX_TRACEBACK_CHARS
    assert len(huge.frames) == exceptions.MAX_FRAME_COUNT and huge.frames[-1].function == "raise_at_depth"


def test_final_exception_is_stored_beyond_count_limit(broker, monkeypatch):
    monkeypatch.setattr(diagnostics, "MAX_EXCEPTION_COUNT", 2)
    with NumpyProbe(broker.address) as probe:
        for index in range(5):
            with contextlib.suppress(ValueError), probe.run():
                raise ValueError(index)
    recording = get_last_recording(broker)
    assert [exception.message for exception in recording.exceptions] == ["0", "1", "4"]
    assert (recording.exception.run, [exception.code for exception in recording.notices]) == (
        4,
        ["exception-limit"],
    )
