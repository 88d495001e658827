"""When `diff` may return `same` or `different`, and which nodes it pairs."""

import numpy as np
import pytest

from tests.support.analysis.recording_builder import build_node, write_recording
from tfdbg_broker.analysis.diff import diff
from tfdbg_broker.common import tensors
from tfdbg_broker.common.recording_id import generate_recording_id
from tfdbg_broker.health import compute_health
from tfdbg_broker.proto import events as ev
from tfdbg_broker.store import open_store
from tfdbg_broker.store.writer.recording_writer import RecordingWriter
from tfdbg_broker.store.writer.store_setup import create_store

NODES = [
    build_node("x", "input", role="feed"),
    build_node("tanh", "tanh", "x"),
    build_node("loss", "mean", "tanh"),
]
TRAIN = ev.RunKind(("graph",), fetches=("loss:0",), phase="train")


def build_entry(name, run, value, keep=True):
    value = np.asarray(value, np.float32)
    data = tensors.encode(value) if keep else None
    return ev.Entry(f"{name}:0", "cpu", run, "float32", value.shape, data, compute_health(value))


def build_entries(run, step, keep=True, size=4):
    x = np.random.default_rng(step).normal(size=size)
    values = {"x": x, "tanh": np.tanh(x), "loss": np.tanh(x).mean()}
    return [build_entry(name, run, value, keep) for name, value in values.items()]


def build_run(run, entries, kind=TRAIN, complete=True):
    return [
        ev.RunStarted(run, run, kind),
        ev.EntryBatch(entries),
        ev.RunEnded(run, run + 0.5, complete=complete),
    ]


def build_runs(steps, **options):
    runs = (build_run(run, build_entries(run, step, **options)) for run, step in enumerate(steps))
    return [event for events in runs for event in events]


@pytest.fixture
def write_chain_recording(tmp_path):
    def write_events(events, outcome="finished", client="torch", **writer_options):
        recording_id = generate_recording_id()
        with RecordingWriter(create_store(tmp_path), recording_id, **writer_options) as writer:
            for event in (
                ev.RecordingOpened("train.py", client, 0.0),
                ev.GraphPart("graph", NODES),
                *events,
            ):
                writer.apply(event)
                if writer_options and isinstance(event, ev.RunEnded):
                    writer.commit(ev.Position())
            writer.apply(ev.RecordingClosed(outcome, 0.0))
            writer.commit(ev.Position())
        return open_store(tmp_path).recording(recording_id)

    return write_events


def test_equal_health_is_same_with_note(write_chain_recording):
    comparison = diff(
        write_chain_recording(build_runs(range(3))), write_chain_recording(build_runs(range(3), keep=False))
    )
    assert (comparison.verdict, comparison.gaps, comparison.by_health) == ("same", [], 9)
    assert "Values were not compared" in comparison.summary


def test_evicted_values_are_compared_by_health(write_chain_recording):
    events = build_runs(range(12), size=2**16)
    evicted = write_chain_recording(events, disk_budget=2**22)
    assert evicted.evicted
    comparison = diff(write_chain_recording(events), evicted)
    assert comparison.verdict == "same"
    assert comparison.by_values + comparison.by_health == 36
    assert "by health only" in comparison.summary
    assert "were evicted" in comparison.notes[0]


def test_missed_runs_make_difference_a_gap(write_chain_recording):
    late = write_chain_recording(
        [ev.Notice("runs-missed", "No broker was connected.", 2), *build_runs(range(2, 5))]
    )
    comparison = diff(write_chain_recording(build_runs(range(5))), late)
    assert (comparison.verdict, comparison.first) == ("inconclusive", None)
    assert comparison.gaps[0].startswith("Second recording:")
    assert "No broker was connected." in comparison.gaps[0]
    assert "x:0 in run 0, which an offset alone can cause" in comparison.gaps[1]


@pytest.mark.parametrize(("last_step", "verdict"), [(2, "inconclusive"), (9, "different")])
def test_failed_run_is_compared_up_to_exception(write_chain_recording, last_step, verdict):
    failed_run = build_run(2, build_entries(2, last_step)[:2], ev.RunKind(("graph",)), complete=False)
    failed_run.insert(2, ev.ProgramException("IndexError", "index 9 is out of range", "", 2))
    failed = write_chain_recording([*build_runs(range(2)), *failed_run], "failed")
    comparison = diff(failed, write_chain_recording(build_runs(range(3))))
    assert (comparison.verdict, comparison.divergence) == (verdict, None)
    assert "IndexError" in comparison.gaps[0]
    assert comparison.first is None or (comparison.first.tensor, comparison.first.run) == ("x:0", 2)


def test_equal_truncated_recordings_are_inconclusive(write_chain_recording):
    events = [*build_runs(range(2)), *build_run(2, build_entries(2, 2)[:1], complete=False)]
    comparison = diff(write_chain_recording(events, "gone"), write_chain_recording(events, "gone"))
    assert comparison.verdict == "inconclusive"
    assert all(gap.startswith("Both recordings") for gap in comparison.gaps)


def test_empty_recordings_are_inconclusive(write_chain_recording):
    assert diff(write_chain_recording([]), write_chain_recording([])).verdict == "inconclusive"


def test_resent_entry_is_not_counted(write_chain_recording):
    x, *others = build_entries(0, 0, keep=False)
    resent = write_chain_recording(build_run(0, [x, build_entries(0, 0)[0], *others]))
    assert diff(resent, write_chain_recording(build_run(0, [x, *others]))).verdict == "same"


def test_extra_loop_iteration_is_inconclusive(write_chain_recording):
    entries = build_entries(0, 0)
    longer = write_chain_recording(build_run(0, [entries[0], *entries]))
    comparison = diff(longer, write_chain_recording(build_run(0, entries)))
    assert (comparison.verdict, comparison.unmatched.entries) == ("inconclusive", 1)


def test_equal_nonfinite_counts_without_statistics_are_inconclusive(write_chain_recording):
    counts_only = ev.Health(0, 0, -1, -1, -1, 0, *[np.nan] * 4)
    entries = [ev.Entry(f"{node.name}:0", "cpu", 0, "float32", (4,), None, counts_only) for node in NODES]
    comparison = diff(
        write_chain_recording(build_run(0, entries)), write_chain_recording(build_run(0, entries))
    )
    assert comparison.verdict == "inconclusive"
    assert "3 tensors with neither values nor statistics" in comparison.gaps[-1]


@pytest.mark.parametrize("kind", [TRAIN, ev.RunKind(("graph",))], ids=["with a result", "without a result"])
def test_unwatched_outputs_are_inconclusive(write_chain_recording, kind):
    events = build_run(0, build_entries(0, 0)[:1], kind)
    comparison = diff(write_chain_recording(events), write_chain_recording(events))
    assert comparison.verdict == "inconclusive"
    assert "loss" in comparison.gaps[0]


@pytest.mark.parametrize(
    ("client", "op", "slot", "verdict"),
    [
        ("torch", "mkldnn_rnn_layer", 3, "same"),
        ("torch", "mkldnn_rnn_layer", 2, "different"),
        ("torch", "_scaled_dot_product_efficient_attention", 3, "same"),
        ("torch", "_scaled_dot_product_efficient_attention", 0, "different"),
        ("torch", "cudnn_batch_norm", 3, "same"),
        ("torch", "cudnn_batch_norm", 4, "different"),
        ("stock", "FusedBatchNormV3", 5, "same"),
        ("stock", "FusedBatchNormV3", 2, "different"),
        ("stock", "CudnnRNNV3", 3, "same"),
        ("stock", "Empty", 0, "same"),
        ("torch", "Empty", 0, "different"),
    ],
)
def test_scratch_outputs_and_copies_are_skipped(write_chain_recording, client, op, slot, verdict):
    nodes = [
        ev.Node("kernel", op, inputs=("x:0",), outputs=("float32",) * 6),
        ev.Node(
            "copy",
            "clone" if client == "torch" else "Identity",
            inputs=(f"kernel:{slot}",),
            outputs=("float32",),
        ),
    ]
    recordings = []
    for value in ([1.0], [np.nan, 2.0]):
        output, copy = build_entry("kernel", 0, value), build_entry("copy", 0, value)
        output.tensor = f"kernel:{slot}"
        events = build_run(0, [*build_entries(0, 0), output, copy])
        recordings.append(write_chain_recording([ev.GraphPart("graph", nodes), *events], client=client))
    assert diff(*recordings).verdict == verdict


def test_equal_generated_names_with_other_inputs_are_not_paired(write_chain_recording):
    values = {"a": 1.0, "b": 2.0}
    recordings = []
    for sources in ({"Neg": "a", "Neg_1": "b"}, {"Neg": "b", "Neg_1": "a"}):
        nodes = [build_node(name, "Placeholder", role="feed") for name in values]
        nodes += [build_node(name, "Neg", source) for name, source in sources.items()]
        outputs = values | {name: -values[source] for name, source in sources.items()}
        entries = [*build_entries(0, 0), *(build_entry(name, 0, value) for name, value in outputs.items())]
        events = [ev.GraphPart("graph", nodes), *build_run(0, entries)]
        recordings.append(write_chain_recording(events, client="stock"))
    comparison = diff(*recordings)
    assert (comparison.verdict, comparison.renamed) == ("same", {"Neg:0": "Neg_1:0", "Neg_1:0": "Neg:0"})


def test_results_of_different_ops_are_compared(tmp_path):
    recordings = [
        write_recording(tmp_path, [{"x": 1.0, op: value}], [NODES[0], build_node(op, op, "x")], [op])
        for op, value in (("tanh", 0.76), ("relu", 1.0))
    ]
    comparison = diff(*recordings)
    assert (comparison.verdict, comparison.first.other_tensor) == ("different", "relu:0")
    assert comparison.divergence.precedes_difference
    assert [line.ops for line in comparison.divergence.other_lines] == [["relu"]]
