"""Generates events, writes them as history does, and compares a store with them."""

import math
import warnings

import numpy as np
import pytest
import zarr

from tfdbg_broker.common import tensors
from tfdbg_broker.health import compute_health
from tfdbg_broker.proto.events import (
    Entry,
    EntryBatch,
    Position,
    RecordingClosed,
    RecordingOpened,
    RunEnded,
    RunKind,
    RunStarted,
)
from tfdbg_broker.store import ValueNotKept, open_store
from tfdbg_broker.store.writer.recording_writer import RecordingWriter

ID = "20270101-000000-0000000"
OPENED = RecordingOpened("train.py", "stock", 1.8e9)
CLOSED = RecordingClosed("finished", 1.8e9 + 60)
DTYPES = sorted(tensors.DTYPES)


def generate_value(random, dtype, shape):
    """Return an array of random bits, which includes NaN payloads and -0."""
    count = math.prod(shape)
    if dtype in tensors.TEXT_DTYPES:
        value = np.empty(count, object)
        value[:] = [random.bytes(size) + b"\0" * (size % 2) for size in random.integers(0, 9, count)]
        return value.reshape(shape)
    bits = random.integers(0, 2 if dtype == "bool" else 256, count * tensors.get_numpy_dtype(dtype).itemsize)
    return bits.astype(np.uint8).view(tensors.get_numpy_dtype(dtype)).reshape(shape)


def build_entry(tensor, run, value, dtype=None, **fields):
    value = np.asarray(value)
    dtype = dtype or ("string" if value.dtype == object else value.dtype.name)
    arguments = {"device": "cpu", "data": tensors.encode(value)} | fields
    return Entry(tensor, run=run, dtype=dtype, shape=value.shape, **arguments)


def build_run_events(run, entries):
    return [RunStarted(run, 1.8e9 + run, RunKind()), EntryBatch(entries), RunEnded(run, 1.8e9 + run + 0.5)]


def generate_batches(seed, runs=12, watches=8):
    """Return one list of events for each run, from watches that cover each special case of the writer."""
    random = np.random.default_rng(seed)
    generators = [_create_watch_generator(random, f"t{number}:0", runs) for number in range(watches)]
    batches = [
        build_run_events(run, [entry for generate_entries in generators for entry in generate_entries(run)])
        for run in range(runs)
    ]
    return [[OPENED], *batches, [CLOSED]]


def _create_watch_generator(random, name, runs):
    dtype = str(random.choice(DTYPES)) if random.random() < 0.5 else "float32"
    shape = [(), (3,), (2, 5), (5, 3, 4), (3, 100), (1100,)][random.integers(6)]
    if dtype in tensors.TEXT_DTYPES:
        shape = tuple(min(size, 6) for size in shape)
    first_changing_run = random.choice([0, 0, random.integers(runs), runs])
    repeats, changes_shape, omits_values, loops, changes_dtype = random.random(5) < [0.3, 0.25, 0.2, 0.2, 0.1]
    first_run = random.choice([0, 0, 0, random.integers(runs)])
    latest = [generate_value(random, dtype, shape), dtype]

    def generate_entry(run):
        if run >= first_changing_run and not (repeats and random.random() < 0.7):
            current_shape = (
                (random.integers(4), *shape[1:]) if changes_shape and random.random() < 0.5 else shape
            )
            current_dtype = "int16" if changes_dtype and random.random() < 0.3 else dtype
            latest[:] = generate_value(random, current_dtype, current_shape), current_dtype
        if omits_values and (choice := random.integers(4)) < 2:
            fields = {"health": compute_health(latest[0])} if choice else {"initialized": False}
            return build_entry(name, run, *latest, data=None, **fields)
        return build_entry(name, run, *latest)

    return lambda run: [
        generate_entry(run) for _ in range(random.integers(4) if loops else 1) if run >= first_run
    ]


def write_batches(
    path, batches, budget=None, recording=ID, commit_interval=1, stop=None, on_commit=lambda count: None
):
    """Resume `recording` with `batches`, commit every `commit_interval` batches, and return a snapshot."""
    with RecordingWriter(path, recording, budget) as writer:
        stop = len(batches) if stop is None else stop
        for number in range(writer.position.sequence, stop):
            for event in batches[number]:
                writer.apply(event)
            if number % commit_interval == 0 or number == stop - 1:
                writer.commit(Position("epoch", number + 1))
                on_commit(number + 1)
    return open_store(path).recording(recording)


def write_runs(path, runs, budget=None, recording=ID, commit_interval=1000, closed=True):
    """Write a recording from `runs`, which has each run's values by tensor name, and return a snapshot."""
    batches = [
        build_run_events(run, [build_entry(name, run, value) for name, value in values.items()])
        for run, values in enumerate(runs)
    ]
    return write_batches(path, [[OPENED], *batches, [CLOSED] * closed], budget, recording, commit_interval)


def list_entries(batches):
    return [
        entry
        for batch in batches
        for event in batch
        if isinstance(event, EntryBatch)
        for entry in event.entries
    ]


def assert_bitwise_equal(actual, expected):
    """Assert that `actual` has the dtype, shape and bytes of `expected`."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert bytes(tensors.encode(actual)) == bytes(tensors.encode(expected))


def decode_value(entry):
    return tensors.decode(entry.dtype, entry.shape, entry.data)


def assert_matches_events(recording, batches):
    """Assert that `recording` contains exactly the `batches` that its position covers."""
    expected = list_entries(batches[: recording.manifest.position.sequence])
    assert recording.rows == len(expected)
    assert recording.tensors == list(dict.fromkeys(entry.tensor for entry in expected))
    for info, entry in zip(recording.entries(range(recording.rows)), expected, strict=True):
        assert (info.watch.tensor, info.run) == (entry.tensor, entry.run)
        assert (info.dtype, info.shape) == (entry.dtype, entry.shape)
        health = entry.health if entry.data is None else compute_health(decode_value(entry))
        assert (info.health is None) == (health is None)
        assert health is None or np.allclose(info.health, health, equal_nan=True, atol=0)
        if entry.data is None:
            assert info.state == ("not_kept" if entry.initialized else "uninitialized")
        else:
            assert info.state == "kept" or (recording.manifest.packed_tables and info.state == "evicted")
        if info.state == "kept":
            assert_bitwise_equal(recording.value(info.row), decode_value(entry))
        else:
            with pytest.raises(ValueNotKept):
                recording.value(info.row)


def read_zarr_nodes(path, recording=ID):
    """Return the nodes that plain Zarr finds under `watches`, by path. Any other file is an error."""
    with warnings.catch_warnings(action="error"):
        return dict(
            zarr.open_group(f"{path}/recordings/{recording}/watches", mode="r").members(max_depth=None)
        )


def read_watch_nodes(path, recording=ID):
    named = [node for node in read_zarr_nodes(path, recording).values() if "tensor" in node.attrs]
    nodes = {node.attrs["tensor"]: node for node in named}
    assert len(nodes) == len(named)
    return nodes


def assert_zarr_matches_events(path, batches):
    """Assert that plain Zarr reads the finalized recording of `batches` as documented."""
    recording, nodes, by_name = open_store(path).recording(ID), read_watch_nodes(path), {}
    for entry in list_entries(batches):
        by_name.setdefault(entry.tensor, []).append(entry)
    for name, entries in by_name.items():
        distinct = {bytes(entry.data) for entry in entries if entry.data}
        node, forms = nodes.get(name), {(entry.dtype, entry.shape) for entry in entries}
        if not recording.evicted:
            assert (node is not None) == bool(distinct)
            if len(forms) == 1 and len(distinct) > 1 and recording[name].kept.all():
                assert isinstance(node, zarr.Array) == (entries[0].dtype in tensors.NUMPY_DTYPES)
        if isinstance(node, zarr.Array):
            assert_bitwise_equal(node[:], np.stack([decode_value(entry) for entry in entries]))
        elif node is not None:
            for part, array in node.arrays():
                assert array.nchunks_initialized == array.nchunks
                if part.startswith("stacked"):
                    assert {row.tobytes() for row in array[:]} <= distinct
