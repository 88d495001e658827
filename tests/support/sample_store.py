"""A small store with each kind of value and name that the reading interfaces must handle."""

import ml_dtypes
import numpy as np

from tfdbg_broker.common import tensors
from tfdbg_broker.common.recording_id import generate_recording_id
from tfdbg_broker.health import compute_health
from tfdbg_broker.proto.events import (
    Entry,
    EntryBatch,
    GraphPart,
    Node,
    Notice,
    Position,
    RecordingClosed,
    RecordingOpened,
    RunEnded,
    RunKind,
    RunStarted,
)
from tfdbg_broker.store.writer.recording_writer import RecordingWriter
from tfdbg_broker.store.writer.store_setup import create_store

DEVICE = "/job:localhost/replica:0/task:0/device:CPU:0"
RUNS = 50
FIRST_NONFINITE_RUN = 30
ODD_NAME = "../<script>\x1b[2J:0"
HEALTH_ONLY = "dense/kernel:0"


def generate_values(run):
    random = np.random.default_rng(run)
    relu = random.normal(size=(16, 100)).astype(np.float32)
    if run >= FIRST_NONFINITE_RUN:
        relu[3, 5] = np.nan
    return {
        "x:0": random.integers(0, 255, (2, 3, 4)).astype(np.uint8),
        HEALTH_ONLY: random.normal(size=(4, 4)),
        "dense/Relu:0": relu,
        "half:0": random.normal(size=3).astype(ml_dtypes.bfloat16),
        "growing:0": np.arange(2 * (run % 3 + 1)).reshape(-1, 2),
        "words:0": np.array([b"=SUM(A1:A9)", "café, ☕".encode(), b"\x1b[31m\xff\n"], object),
        "empty:0": np.zeros((0, 3), np.float32),
        ODD_NAME: np.array(1.5 - 2j, np.complex64),
        "loss:0": np.array(1.7e-5 * (run + 1) if run < FIRST_NONFINITE_RUN else np.nan, np.float32),
    }


def generate_history(tensor):
    return np.stack([generate_values(run)[tensor] for run in range(RUNS)])


def write_sample_store(path):
    create_store(path)
    _write_recording(path, "first.py", runs=2)
    _write_recording(path, "train.py", runs=RUNS)
    return path


def _write_recording(path, label, runs):
    names = [tensors.get_node_name(name) for name in generate_values(0)]
    nodes = [Node(name, "Op", DEVICE, outputs=("float32",)) for name in [*names, "unwatched"]]
    kind = RunKind(("graph",), feeds=("x:0",), fetches=("loss:0",), devices=(DEVICE,))
    events = [
        RecordingOpened(label, "stock", 1.8e9),
        GraphPart("graph", nodes),
        Notice("skipped", "An event was skipped."),
    ]
    for run in range(runs):
        entries = [_build_entry(name, run, value) for name, value in generate_values(run).items()]
        events += [RunStarted(run, 1.8e9 + run, kind), EntryBatch(entries), RunEnded(run, 1.8e9 + run + 0.5)]
    with RecordingWriter(path, generate_recording_id()) as writer:
        for event in [*events, RecordingClosed("finished", 1.8e9 + runs)]:
            writer.apply(event)
        writer.commit(Position())


def _build_entry(name, run, value):
    dtype = "string" if value.dtype == object else value.dtype.name
    data = None if name == HEALTH_ONLY else tensors.encode(value)
    return Entry(name, DEVICE, run, dtype, value.shape, data, compute_health(value))
