"""Sample recordings for the page, computed with NumPy and written with the store's writer."""

import ml_dtypes
import numpy as np

from tfdbg_broker.common import tensors
from tfdbg_broker.common.recording_id import generate_recording_id
from tfdbg_broker.health import compute_health
from tfdbg_broker.proto.events import (
    Entry,
    EntryBatch,
    Frame,
    GraphPart,
    Node,
    Notice,
    Position,
    RecordingClosed,
    RecordingOpened,
    Report,
    RunEnded,
    RunKind,
    RunStarted,
    SourceFile,
    Stacks,
)
from tfdbg_broker.stock.graph.rewrites import build_fusion_note
from tfdbg_broker.store.writer.recording_writer import RecordingWriter
from tfdbg_broker.store.writer.store_setup import create_store

CPU, GPU = (f"/job:localhost/replica:0/task:0/device:{name}:0" for name in ("CPU", "GPU"))
RUN_COUNT, FIRST_NON_FINITE_RUN, NON_FINITE_INDEX = 40, 30, (3, 7)
HTML_INJECTION_NAME = "../<img src=x onerror=alert(1)>"
SOURCE_PATH = "/home/user/train.py"
SOURCE_LINES = """\
def model(x):
    h = x @ kernel
    p = exp(-h)
    return p

def loss_of(p):
    logs = log(p)  # <script>alert(1)</script>
    return mean(logs)

loss = loss_of(model(x))
train = minimize(loss)""".splitlines()
LINE_BY_NODE = {
    "dense/MatMul": 2,
    "dense/Exp": 3,
    "loss/Log": 7,
    "loss/Mean": 8,
    "gradients/Log_grad": 11,
    "gone": 2,
}


def write_events(path, label, events, outcome="finished", disk_budget=None):
    """Write `events` as a recording with `label` to the store at `path`, and return its ID."""
    create_store(path)
    recording_id = generate_recording_id()
    with RecordingWriter(path, recording_id, disk_budget) as writer:
        writer.apply(RecordingOpened(label, "stock", 1.8e9))
        for event in events:
            writer.apply(event)
            if disk_budget and isinstance(event, RunEnded):
                writer.commit(Position())
        writer.apply(RecordingClosed(outcome, 1.8e9))
        writer.commit(Position())
    return recording_id


def build_entry(name, run, value, device=CPU, keep_value=True, **fields):
    """Build the entry of node `name` in `run`, with `value` or, unless `keep_value`, only its health."""
    value = np.asarray(value)
    dtype = "string" if value.dtype == object else value.dtype.name
    data, health = (tensors.encode(value), None) if keep_value else (None, compute_health(value))
    return Entry(f"{name}:0", device, run, dtype, value.shape, data, health, **fields)


def build_node(name, op="Op", *inputs, device=CPU, **fields):
    """Build the node `name` of type `op` that consumes the nodes `inputs`."""
    return Node(
        name, op, device, tuple(f"{input_name}:0" for input_name in inputs), outputs=("float32",), **fields
    )


def build_run_events(run, entries, kind=None):
    """Return the events of one complete `run` that contains `entries`."""
    return [RunStarted(run, 1.8e9, kind or RunKind(("graph",))), EntryBatch(entries), RunEnded(run, 1.8e9)]


def compute_model_values(run, drift=0.0):
    """Return the tensors of `run`. One input grows until its exponential underflows and the log is -inf."""
    random = np.random.default_rng(run)
    x = random.normal(size=(8, 12)).astype(np.float32)
    x[NON_FINITE_INDEX] = 3.3 * run if run < FIRST_NON_FINITE_RUN else 120
    kernel = np.eye(12, dtype=np.float32)
    with np.errstate(all="ignore"):
        h = x @ kernel
        p = np.exp(-h) * np.float32(1 + drift * max(run - 4, 0))
        logs = np.log(p)
        log_gradient = p / p / p.size
    return {
        "x": x,
        "dense/kernel": kernel,
        "dense/MatMul": h,
        "dense/Exp": p,
        "loss/Log": logs,
        "loss/Mean": logs.mean(),
        "gradients/Log_grad": log_gradient,
        "gradients/kernel_grad": x.T @ log_gradient,
    }


def generate_model_events(run_count=RUN_COUNT, drift=0.0):
    """Yield `run_count` runs of a small model, whose values change by `drift` per run after run 4."""
    nodes = [
        build_node("x", "Placeholder", role="feed"),
        build_node("dense/kernel", "Variable", role="weight", weight="dense/kernel"),
        build_node(
            "dense/MatMul", "MatMul", "x", "dense/kernel", note=build_fusion_note(["MatMul", "BiasAdd"])
        ),
        build_node("dense/Exp", "Exp", "dense/MatMul"),
        build_node("loss/Log", "Log", "dense/Exp"),
        build_node("loss/Mean", "Mean", "loss/Log"),
    ]
    backward = [
        build_node("gradients/Log_grad", "RealDiv", "dense/Exp", forward="loss/Log", device=GPU),
        build_node(
            "gradients/kernel_grad",
            "MatMul",
            "x",
            "gradients/Log_grad",
            role="gradient",
            weight="dense/kernel",
            device=GPU,
        ),
    ]
    frames = [
        Frame(SOURCE_PATH, 10, "<module>", True),
        Frame("/lib/site-packages/tensorflow/ops.py", 5, "op", False),
    ]
    frames += [Frame(SOURCE_PATH, line, "model", True) for line in LINE_BY_NODE.values()]
    yield GraphPart("train", nodes + backward)
    yield GraphPart("evaluate", nodes)
    yield Stacks(
        frames,
        [(0, 2 + index, 1) for index in range(len(LINE_BY_NODE))],
        {name: index for index, name in enumerate(LINE_BY_NODE)},
    )
    yield SourceFile(SOURCE_PATH, SOURCE_LINES)
    train = RunKind(("train",), ("x:0",), ("loss/Mean:0",), ("train",), (CPU, GPU))
    evaluate = RunKind(("evaluate",), ("x:0",), ("loss/Mean:0",), (), (CPU,))
    for run in range(run_count):
        values, training = compute_model_values(run, drift), run % 10 != 5
        executed_nodes = nodes + backward * training
        entries = [build_entry(node.name, run, values[node.name], node.device) for node in executed_nodes]
        yield from build_run_events(run, entries, train if training else evaluate)
        yield Report(run, "", {"loss": float(values["loss/Mean"])})
        yield Report(run, "dense", {"sparsity": run / 100})


def compute_sample_values(run):
    """Return tensors of many dtypes and ranks for `run`."""
    random = np.random.default_rng(run)
    ramp = np.linspace(0, 1, 16, dtype=np.float32)
    sparse_outliers = np.zeros((600, 900), np.float32)
    sparse_outliers[411, 733], sparse_outliers[17, 19] = np.nan, 5
    return {
        "scalar": np.float32(1.7e-5 * (run + 1)),
        "vector": np.arange(10, dtype=np.float32) + run,
        "matrix": np.arange(12, dtype=np.float32).reshape(3, 4) + np.float32(0.1 * run),
        "photos": np.stack(
            [
                np.stack(np.broadcast_arrays(ramp, ramp[:, None], np.float32(index / 4)), -1)
                for index in range(4)
            ]
        ),
        "maps": random.normal(size=(2, 8, 8, 6)).astype(np.float32),
        "spiky": sparse_outliers,
        "half": random.normal(size=3).astype(ml_dtypes.bfloat16),
        "waves": np.array([3 + 4j, 1j], np.complex64),
        "big": np.array([2**62 + 1, 2**62 + 3]),
        "growing": np.arange(run + 1, dtype=np.int32),
        "words": np.array(["café ☕".encode(), b"<script>alert(1)</script>\xff"], object),
        "empty": np.zeros((0, 3), np.float32),
        HTML_INJECTION_NAME: np.float32(1),
    }


def generate_sample_events(run_count=6):
    """Yield `run_count` runs with every kind of value, and every reason for a missing value."""
    blocks = [
        build_node(f"block_{index}/add", "Add", *[f"block_{index - 1}/add"] * (index > 0))
        for index in range(500)
    ]
    yield GraphPart(
        "graph", [*map(build_node, [*compute_sample_values(0), "weights", "served", "unset"]), *blocks]
    )
    yield Notice("skipped", "A malformed event was skipped.", 3)
    for run in range(run_count):
        entries = [build_entry(name, run, value) for name, value in compute_sample_values(run).items()]
        entries += [
            build_entry("weights", run, np.ones(4), keep_value=False),
            build_entry("served", run, np.float32(run), inferred=True),
            Entry("unset:0", CPU, run, "float32", (), initialized=False),
            build_entry("block_321/add", run, np.float32([1, np.nan if run == run_count - 1 else 1])),
        ]
        yield from build_run_events(run, entries)


def generate_over_budget_events(run_count=60):
    """Yield `run_count` runs of a 1 MB tensor, to exceed a disk budget."""
    yield GraphPart("graph", [build_node("wide")])
    for run in range(run_count):
        yield from build_run_events(run, [build_entry("wide", run, np.full(250_000, run + 1, np.float32))])


def write_sample_recordings(path):
    """Write all sample recordings to the store at `path`, and return their IDs by name."""
    return {
        "value_kinds": write_events(path, "value_kinds.py", generate_sample_events(), "gone"),
        "budget": write_events(path, "budget.py", generate_over_budget_events(), disk_budget=20 * 2**20),
        "drifting": write_events(path, "drifting.py", generate_model_events(run_count=20, drift=0.01)),
        "model": write_events(path, "train.py", generate_model_events()),
    }
