"""Writes synthetic recordings directly into a store."""

import numpy as np

from tfdbg_broker.common import tensors
from tfdbg_broker.common.recording_id import generate_recording_id
from tfdbg_broker.health import compute_health
from tfdbg_broker.proto import events as ev
from tfdbg_broker.store import open_store
from tfdbg_broker.store.writer.recording_writer import RecordingWriter
from tfdbg_broker.store.writer.store_setup import create_store

SOURCE = "/project/train.py"


def build_node(name, op, *inputs, **fields):
    """Build a float32 node that reads slot 0 of each node in `inputs`."""
    return ev.Node(name, op, inputs=tuple(f"{source}:0" for source in inputs), outputs=("float32",), **fields)


def _build_entry(name, run, value, keep):
    value = np.asarray(value)
    dtype = "string" if value.dtype == object else value.dtype.name
    data, health = (tensors.encode(value), None) if keep else (None, compute_health(value))
    return ev.Entry(f"{name}:0", "cpu", run, dtype, value.shape, data, health)


def write_recording(store, runs, nodes=(), fetches=(), keep=True, kinds=None, complete=True, client="stock"):
    """Write a recording of `runs` into `store`, and return it.

    Each run is a sequence of (node, value) pairs, or a dict. A node's line is its index in `nodes` plus 1.
    """
    recording_id, names = generate_recording_id(), [node.name for node in nodes]
    frames = [ev.Frame(SOURCE, line + 1, "model", True) for line in range(len(nodes))]
    default_kind = ev.RunKind(("graph",), fetches=tuple(f"{name}:0" for name in fetches))
    with RecordingWriter(create_store(store), recording_id) as writer:
        writer.apply(ev.RecordingOpened("train.py", client, 0.0))
        writer.apply(ev.GraphPart("graph", list(nodes)))
        writer.apply(ev.SourceFile(SOURCE, [f"{node.op.lower()}(...)" for node in nodes]))
        writer.apply(
            ev.Stacks(
                frames,
                [(index,) for index in range(len(nodes))],
                {name: index for index, name in enumerate(names)},
            )
        )
        for run, values in enumerate(runs):
            pairs = values.items() if isinstance(values, dict) else values
            writer.apply(ev.RunStarted(run, run, kinds[run] if kinds else default_kind))
            writer.apply(ev.EntryBatch([_build_entry(name, run, value, keep) for name, value in pairs]))
            writer.apply(ev.RunEnded(run, run + 0.5, complete=complete))
            if writer.buffered_bytes > 1 << 26:
                writer.commit(ev.Position())
        writer.apply(ev.RecordingClosed("finished", 0.0))
        writer.commit(ev.Position())
    return open_store(store).recording(recording_id)
