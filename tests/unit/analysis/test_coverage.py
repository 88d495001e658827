"""Which recordings are `clean`, and which recordings form a job."""

import json
import math

import pytest

from tests.support.analysis.recording_builder import build_node
from tests.support.cli_runner import run_command
from tfdbg_broker.analysis.coverage import compute_coverage
from tfdbg_broker.analysis.explain import explain
from tfdbg_broker.analysis.explain.harm import is_run_harmful
from tfdbg_broker.analysis.jobs import explain_job, find_job
from tfdbg_broker.common.recording_id import generate_recording_id
from tfdbg_broker.proto import events as ev
from tfdbg_broker.store import open_store
from tfdbg_broker.store.writer.recording_writer import RecordingWriter
from tfdbg_broker.store.writer.store_setup import create_store

FINITE = ev.Health(0, 0, 0, 0, 1, 0, 1, 1, 1, 0)
NAN = ev.Health(1, 0, 0, 0, 0, 0, *[math.nan] * 4)
NAN_COUNT_ONLY = ev.Health(0, -1, -1, -1, -1, -1, *[math.nan] * 4)
NODES = [
    build_node("weight", "parameter", role="weight", weight="weight"),
    build_node("hidden", "log", "weight"),
    build_node("loss", "mean", "hidden"),
    build_node("grad", "mul", "hidden", role="gradient", weight="weight"),
    build_node("step", "add_", "weight", "grad", role="update", weight="weight"),
]
HEALTHY = {node.name: FINITE for node in NODES}
HARMED = HEALTHY | {"hidden": NAN, "loss": NAN}
KIND = ev.RunKind(("graph",), fetches=("loss:0",))


def create_run(run, healths, complete=True, start=0):
    """Return the events of `run`, which has not ended if `complete` is None."""
    entries = [
        ev.Entry(f"{name}:0", "cpu", run, "float32", (), None, health) for name, health in healths.items()
    ]
    events = [ev.RunStarted(run, start + run, KIND), ev.EntryBatch(entries)]
    return events if complete is None else [*events, ev.RunEnded(run, start + run + 0.5, complete=complete)]


def write_recording(
    store, runs, events=(), outcome="finished", nodes=NODES, start=0, end=None, client="torch", **opened
):
    """Write one run a second from `start`. With `outcome` None, return the recording while it is live."""
    recording_id = generate_recording_id()
    with RecordingWriter(create_store(store), recording_id) as writer:
        writer.apply(ev.RecordingOpened(opened.pop("label", "train.py"), client, start, **opened))
        writer.apply(ev.GraphPart("graph", nodes))
        for run, healths in enumerate(runs):
            for event in create_run(run, healths, start=start):
                writer.apply(event)
        for event in [*events, *([ev.RecordingClosed(outcome, end or start + len(runs))] if outcome else [])]:
            writer.apply(event)
        writer.commit(ev.Position())
        return open_store(store).recording(recording_id)


def omit_entries(*names):
    return {name: health for name, health in HEALTHY.items() if name not in names}


def create_exception(run, message="no disk", exception_type="OSError", **fields):
    return ev.ProgramException(exception_type, message, "Traceback", run, **fields)


OPAQUE_TRAINING = [
    *NODES,
    ev.Node("handle", "VarHandleOp"),
    build_node("call", "Call", "handle", opaque=True),
]
INCOMPLETE = {
    "nothing-recorded": {"runs": [{}]},
    "runs-missed": {"events": [ev.Notice("runs-missed", "21 runs were not recorded.", 21)]},
    "fit-aborted": {"events": [ev.Notice("fit-aborted", "fit did not return.")]},
    "torch-compile": {"events": [ev.Notice("torch-compile", "It ran eagerly.")]},
    "sealed-call": {"events": [ev.Notice("sealed-call", "It was not observed.")]},
    "run-open": {"events": create_run(1, omit_entries("step"), None), "outcome": None},
    "run-incomplete": {"events": [*create_run(1, omit_entries("step"), False), *create_run(2, HEALTHY)]},
    "exception": {"events": [*create_run(1, {}, False), create_exception(1), *create_run(2, HEALTHY)]},
    "interrupted": {"outcome": "interrupted"},
    "gone": {"outcome": "gone"},
    "unwatched": {"runs": [omit_entries("grad", "step")]},
    "no-health": {"runs": [HEALTHY, HEALTHY | {"loss": NAN_COUNT_ONLY}]},
    "unreadable": {
        "runs": [omit_entries("loss")],
        "nodes": [*NODES, ev.Node("loss", "mean", outputs=(None,), note="It is a subclass.")],
    },
    "opaque": {"nodes": OPAQUE_TRAINING, "client": "tensorflow"},
}
COMPLETE = {
    "fully watched": {},
    "live between runs": {"outcome": None},
    "only sinks watched": {"runs": [omit_entries("hidden")]},
    "fused op": {"nodes": [*NODES, build_node("hidden", "FusedMatMul", "weight", opaque=True)]},
    "large value": {"events": [ev.Notice("value-too-large", "Only its health was kept.")]},
    "branch not taken": {
        "client": "tensorflow",
        "nodes": [
            *NODES,
            build_node("cond/then/x", "Mul", "grad"),
            build_node("w", "Assign", "cond/then/x", role="update"),
        ],
    },
}


@pytest.mark.parametrize("code", INCOMPLETE)
def test_gap_makes_verdict_inconclusive(tmp_path, code):
    recording = write_recording(tmp_path, **{"runs": [HEALTHY]} | INCOMPLETE[code])
    [gap] = compute_coverage(recording).gaps
    explanation = explain(recording)
    assert (gap.code, explanation.verdict, explanation.gaps) == (code, "inconclusive", [gap.text])
    assert explanation.summary.startswith("Inconclusive")


@pytest.mark.parametrize("case", COMPLETE)
def test_recording_with_observed_sinks_is_clean(tmp_path, case):
    explanation = explain(write_recording(tmp_path, **{"runs": [HEALTHY]} | COMPLETE[case]))
    assert (explanation.verdict, explanation.gaps) == ("clean", [])


def test_unwatched_gap_lists_its_runs(tmp_path):
    [gap] = explain(
        write_recording(tmp_path, [{}, {}, {}, HEALTHY, HEALTHY, omit_entries("loss"), HEALTHY])
    ).gaps
    assert "in runs 0 to 2 and 5: loss:0" in gap


def test_harm_overrides_gap_and_missed_runs_clear_step(tmp_path):
    complete_explanation = explain(write_recording(tmp_path, [HEALTHY, HEALTHY, HARMED]))
    late_explanation = explain(
        write_recording(tmp_path, [HEALTHY, HEALTHY, HARMED], **INCOMPLETE["runs-missed"])
    )
    assert (complete_explanation.verdict, complete_explanation.findings[0].step) == ("harm", 2)
    assert (late_explanation.verdict, late_explanation.findings[0].step, len(late_explanation.gaps)) == (
        "harm",
        None,
        1,
    )


@pytest.mark.parametrize(
    ("exception", "is_harm"),
    [
        (create_exception(1), False),
        (create_exception(1, "name 'nan' is not defined", "NameError"), False),
        (create_exception(1, "size mismatch", "RuntimeError", node="loss", op="mean"), False),
        (create_exception(1, "input contains NaN", "RuntimeError", node="loss", op="mean"), True),
        (create_exception(1, "cannot convert float NaN to integer", "ValueError"), True),
    ],
    ids=lambda value: getattr(value, "message", value),
)
def test_exception_is_harm_only_if_caused_by_nan(tmp_path, exception, is_harm):
    events = [*create_run(1, {"weight": FINITE, "hidden": NAN}, False), exception]
    recording = write_recording(tmp_path, [HEALTHY], events, "failed")
    explanation = explain(recording)
    assert is_run_harmful(recording, 1) == is_harm
    assert explanation.verdict == ("harm" if is_harm else "inconclusive")
    assert explanation.findings[0].reached == ("exception" if is_harm else None)


@pytest.mark.parametrize(
    ("first", "second", "is_one_job"),
    [
        ({"job_keys": ("a", "b")}, {"job_keys": ("b",), "start": 1}, True),
        ({"job_keys": ("a",)}, {"job_keys": ("b",), "start": 1}, False),
        ({"job_keys": ("a",)}, {"job_keys": ("a",), "start": 60}, False),
        ({"job_keys": ("a",)}, {"start": 1}, False),
        ({}, {"start": 1}, True),
        ({"end": 61}, {"start": 60}, False),
        (
            {"job_keys": ("a",), "processes": (ev.Process(1, -4),)},
            {"job_keys": ("a",), "processes": (ev.Process(2, -4),), "start": 5},
            True,
        ),
        (
            {"job_keys": ("a",), "processes": (ev.Process(1, -4),), "end": 99},
            {"job_keys": ("a",), "processes": (ev.Process(1, -4),), "start": 5},
            False,
        ),
        (
            {"job_keys": ("a",), "processes": (ev.Process(1, -1),)},
            {"job_keys": ("a",), "processes": (ev.Process(2, 1.2),), "start": 3},
            False,
        ),
    ],
    ids=[
        "shared key",
        "other keys",
        "one after another",
        "keys and none",
        "stock clients",
        "stock client closed late",
        "launched together",
        "second fit in a notebook",
        "next process with an imprecise start time",
    ],
)
def test_explain_command_covers_last_job(tmp_path, first, second, is_one_job):
    harmed = write_recording(tmp_path, [HEALTHY, HARMED], label="worker 1", **first)
    healthy = write_recording(tmp_path, [HEALTHY, HEALTHY], label="worker 0", **second)
    expected = [harmed, healthy] if is_one_job else [healthy]
    assert find_job(open_store(tmp_path)) == expected
    code, output, _ = run_command("explain", tmp_path, "--json")
    assert code == is_one_job
    assert [covered["id"] for covered in json.loads(output)["recordings"]] == [
        recording.id for recording in expected
    ]
    assert run_command("explain", tmp_path, "--recording", "worker 0").code == 0


def test_same_fault_on_all_ranks_is_one_finding(tmp_path):
    ranks = [write_recording(tmp_path, [HARMED], rank=rank, job_keys=("a",)) for rank in range(3)]
    [finding] = explain_job(ranks).findings
    assert (finding.rank, finding.other_recordings) == (0, [ranks[1].id, ranks[2].id])


def test_job_with_worker_gap_or_missing_rank_is_inconclusive(tmp_path):
    write_recording(tmp_path, [HEALTHY], outcome="interrupted", label="first", rank=0, job_keys=("a",))
    write_recording(tmp_path, [HEALTHY], label="third", rank=2, job_keys=("a",))
    code, output, _ = run_command("explain", tmp_path)
    assert code == 3
    assert "first: The broker stopped" in output
    assert "no recording of 1 rank: 1." in output


@pytest.mark.parametrize(
    ("world_size", "expected_gaps"),
    [
        (1, []),
        (2, ["The job has no recording of 1 rank: 1."]),
        (2**31 - 1, ["The job has no recording of 2,147,483,646 ranks: 1, 2, 3 and 2,147,483,643 more."]),
    ],
)
def test_unrecorded_rank_below_world_size_is_gap(tmp_path, world_size, expected_gaps):
    write_recording(tmp_path, [HEALTHY], rank=0, world_size=world_size)
    explanation = explain_job(open_store(tmp_path))
    assert explanation.gaps == expected_gaps
    assert explanation.verdict == ("inconclusive" if expected_gaps else "clean")


def test_job_summary_names_killed_rank_before_rank_that_raised(tmp_path):
    error = create_exception(None, "Connection closed by peer", "RuntimeError")
    ranks = [
        write_recording(tmp_path, [HEALTHY], [error], "failed", label="rank 0", rank=0),
        write_recording(tmp_path, [HEALTHY], outcome="gone", label="rank 1", rank=1),
    ]
    expected = "Inconclusive: rank 1 exited unexpectedly, and rank 0 failed with RuntimeError."
    assert explain_job(ranks).summary.startswith(expected)


def test_keras_exception_summary_has_cause_without_ansi_escapes(tmp_path):
    message = (
        "Exception encountered when calling Sequential.call().\n\n"
        "\x1b[1mException encountered when calling Block.call().\n\n"
        "\x1b[1mexpected axis -1 to have value 4\x1b[0m\n\nArguments received by Block.call():\x1b[0m"
    )
    recording = write_recording(
        tmp_path, [HEALTHY], [create_exception(None, message, "ValueError")], "failed"
    )
    [report] = explain(recording).exceptions
    assert report.summary == "ValueError: expected axis -1 to have value 4."
    assert "\x1b" not in report.message
