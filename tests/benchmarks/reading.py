"""Reads a recording of 5 million entries, and times the store's writer and `compact` on their own.

Each read is the first of its kind on a store that was just opened, with the files in the page cache.
"""

import gc
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

from tests.benchmarks._measure import ResultTable, format_duration, measure_median_seconds
from tests.support.broker import COMMAND
from tfdbg_broker import health
from tfdbg_broker.common import tensors
from tfdbg_broker.common.recording_id import generate_recording_id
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
from tfdbg_broker.store import maintenance, open_store
from tfdbg_broker.store.writer.recording_writer import RecordingWriter
from tfdbg_broker.store.writer.store_setup import create_store

RUN_COUNT, WATCH_COUNT = 100_000, 50
DEVICE = "/job:localhost/replica:0/task:0/device:CPU:0"
WIDE_TENSOR, NARROW_TENSOR = "layer_0/Relu:0", "layer_25/Relu:0"


def write_recording(path, runs, runs_per_commit):
    """Write the values in `runs` to the store at `path`, committing every `runs_per_commit` runs.

    Return the CPU seconds of each commit interval, and of finalizing the recording.
    """
    elapsed, seconds = 0, []
    with RecordingWriter(create_store(path), generate_recording_id()) as writer:
        writer.apply(RecordingOpened("benchmark.py", "stock", time.time()))
        for run, values in enumerate(runs):
            entries = [
                Entry(f"layer_{number}/Relu:0", DEVICE, run, "float32", *value)
                for number, value in enumerate(values)
            ]
            started = time.process_time()
            for event in (RunStarted(run, 0.0, RunKind()), EntryBatch(entries), RunEnded(run, 0.0)):
                writer.apply(event)
            if is_due := (run + 1) % runs_per_commit == 0:
                writer.commit(Position())
            elapsed += time.process_time() - started
            if is_due:
                seconds.append(elapsed)
                elapsed = 0
        started = time.process_time()
        writer.apply(RecordingClosed("finished", time.time()))
        writer.commit(Position())
    return seconds, time.process_time() - started


def generate_activations(shapes, runs):
    """Generate activations of `shapes` for `runs` runs, cycling through three sets of values."""
    random = np.random.default_rng(0)
    sets = [
        [
            encode_value(np.maximum(random.standard_normal(shape, np.float32), -0.1 * (shape[0] < 9)))
            for shape in shapes
        ]
        for _ in range(3)
    ]
    return (sets[run % 3] for run in range(runs))


def encode_value(value):
    return value.shape, tensors.encode(value.astype(np.float32))


def generate_long_history():
    shapes = [(16, 32), *[(8,)] * (WATCH_COUNT - 1)]
    yield from generate_activations(shapes, RUN_COUNT - 1)
    yield [*next(generate_activations(shapes, 1))[:-1], encode_value(np.array([np.nan, 1e6, *range(6)]))]


def time_first_read(path, read):
    def time_read():
        recording = open_store(path).recordings[-1]
        assert recording.tensors
        started = time.perf_counter()
        read(recording)
        return time.perf_counter() - started

    return statistics.median(time_read() for _ in range(7))


def time_command(*arguments):
    return measure_median_seconds(
        lambda: subprocess.run([COMMAND, *map(str, arguments)], check=True, capture_output=True), 5
    )


def benchmark_reads(table, path):
    last_row = RUN_COUNT * WATCH_COUNT - 1
    table.add_time(
        "open, and list the tensors", measure_median_seconds(lambda: open_store(path).recordings[-1].tensors)
    )
    table.add_time("latest value", time_first_read(path, lambda recording: recording[WIDE_TENSOR][-1]))
    for name, key, size in ((NARROW_TENSOR, np.s_[:, 3], "32 B"), (WIDE_TENSOR, np.s_[:, 3, 5], "2 kB")):
        seconds = time_first_read(path, lambda recording, name=name, key=key: recording[name][key])
        table.add_time(f"one element across 100,000 runs, of {size} values", seconds)
    array = next(path.glob("recordings/*/watches/0"))
    zarr_seconds = measure_median_seconds(lambda: zarr.open_array(array, mode="r")[:, 3, 5], 5)
    table.add_comparison("the same", seconds, "plain Zarr", zarr_seconds)
    table.add_time(
        "health across 100,000 runs, one field",
        time_first_read(path, lambda recording: recording[WIDE_TENSOR].health["max"]),
    )
    table.add_time(
        "the same, all ten fields",
        time_first_read(path, lambda recording: dict(recording[WIDE_TENSOR].health)),
    )
    for condition in ("nan", "max>1e3", "range>1e3 in layer_4"):
        assert open_store(path).recording().find(condition) == last_row
        seconds = time_first_read(path, lambda recording, condition=condition: recording.find(condition))
        table.add_time(f"first entry that meets `{condition}`, which is the last", seconds)
    table.add_time("`ls`, whole process", time_command("ls", path))
    table.add_time("`ls` of the tensors, whole process", time_command("ls", path, "--recording", -1))
    table.add_time("`show`, whole process", time_command("show", path, WIDE_TENSOR))


def benchmark_writes(table, directory):
    for description, shapes, runs, runs_per_commit in (
        ("170 tensors of 2 kB", [(16, 32)] * 170, 320, 16),
        ("100 tensors of 64 kB", [(128, 128)] * 100, 40, 4),
        ("18 tensors of 8 MB", [(32, 64, 64, 16)] * 18, 6, 1),
        ("one tensor, committed at once", [(16, 32)], 500, 1),
    ):
        seconds, _ = write_recording(
            directory / description, generate_activations(shapes, runs), runs_per_commit
        )
        table.add_time(f"a run of {description}", statistics.median(seconds) / runs_per_commit)
    (first, *later), finalize_seconds = write_recording(
        directory / "many", generate_activations([(4,)] * 20_000, 3), 1
    )
    table.add_time("the first run of 20,000 tensors", first)
    table.add_time("a later one", min(later))
    table.add_time("ending that recording", finalize_seconds)


def benchmark_compact(table, path):
    store = open_store(path)
    before, started = maintenance.measure_disk_usage(path), time.perf_counter()
    maintenance.compact_recording(store, store.recording())
    speed, ratio = (
        before / (time.perf_counter() - started) / 1e6,
        before / maintenance.measure_disk_usage(path),
    )
    table.add_row(f"`compact` of {before / 1e6:,.0f} MB", f"{speed:.0f} MB/s, {ratio:.2g} times smaller")


def main():
    health.load_kernels()
    gc.freeze()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        seconds, _ = write_recording(directory / "long", generate_long_history(), 200)
        os.sync()
        benchmark_reads(ResultTable("Reading a recording of 5 million entries"), directory / "long")
        table = ResultTable("The store's writer alone, health included, in CPU time")
        early, late = (statistics.median(part) / 200 for part in (seconds[:50], seconds[-50:]))
        table.add_row(
            "a run of 50 tensors after 100,000 runs",
            format_duration(late),
            f"at the start: {format_duration(early)}",
        )
        benchmark_writes(table, directory)
        benchmark_compact(ResultTable("Compressing activations"), directory / "18 tensors of 8 MB")


if __name__ == "__main__":
    main()
