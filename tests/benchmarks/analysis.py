"""`explain` on 5 million entries, and `diff` of two recordings of 2 GB. Each is timed as a whole process."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from tests.benchmarks._measure import ResultTable, measure_median_seconds
from tests.support.analysis.recording_builder import build_node, write_recording
from tests.support.broker import COMMAND
from tfdbg_broker.analysis.explain import explain
from tfdbg_broker.store import open_store

RUN_COUNT, OP_COUNT = 25_000, 200


def build_chain(count):
    ops = [
        build_node(f"op_{index}", "Log" if index == count // 2 else "Tanh", f"op_{index - 1}")
        for index in range(1, count)
    ]
    return [build_node("op_0", "Placeholder", role="feed"), *ops]


def generate_long_history(nodes):
    """Generate runs of `nodes`. In the last tenth, every output from the Log on has a NaN."""
    healthy, nonfinite = np.float32([0.5, 0.25]), np.float32([0.5, np.nan])
    before = {node.name: healthy for node in nodes}
    after = before | {node.name: nonfinite for node in nodes[OP_COUNT // 2 :]}
    return (before if run < RUN_COUNT * 0.9 else after for run in range(RUN_COUNT))


def benchmark_explain(table, store):
    nodes = build_chain(OP_COUNT)
    recording = write_recording(store, generate_long_history(nodes), nodes, [nodes[-1].name])
    assert explain(recording).findings[0].op == "Log"
    description = f"`explain` on {recording.rows:,} entries"
    table.add_time(description, measure_median_seconds(lambda: explain(open_store(store).recording()), 5))
    command_seconds = measure_median_seconds(
        lambda: subprocess.run([COMMAND, "explain", store], capture_output=True), 5
    )
    table.add_time("the same, as a command", command_seconds)


def generate_activations(nodes, size, run_count, noise):
    base = np.random.default_rng(0).standard_normal(size, np.float32)
    for run in range(run_count):
        yield {
            node.name: (base + np.float32(run + index)) * np.float32(1 + noise)
            for index, node in enumerate(nodes)
        }


def evict_from_page_cache(store):
    """Evict the files of `store` from the page cache, and return their paths."""
    os.sync()
    files = [path for path in store.rglob("*") if path.is_file()]
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return files


def measure_read_seconds(store):
    files, buffer = evict_from_page_cache(store), bytearray(8 << 20)
    started = time.perf_counter()
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - started


def measure_diff(store):
    """Return the seconds and the peak resident megabytes of `diff` on `store`."""
    evict_from_page_cache(store)
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([COMMAND, "diff", store], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.01)
    assert process.returncode == 0
    return time.perf_counter() - started, peak / 1e6


def benchmark_diff(table, description, nodes, size, noise):
    with tempfile.TemporaryDirectory() as directory:
        store, run_count = Path(directory), 2**29 // size // len(nodes)
        for recording_noise in (0, noise):
            write_recording(store, generate_activations(nodes, size, run_count, recording_noise), nodes)
        rounds = [(*measure_diff(store), measure_read_seconds(store)) for _ in range(3)]
    seconds, megabytes, read_seconds = np.median(rounds, axis=0)
    table.add_comparison(
        f"`diff` of two 2 GB recordings, {description}", seconds, "reading the files", read_seconds
    )
    table.add_row("its peak memory", f"{megabytes:.0f} MB")


def main():
    table = ResultTable("Explain and diff")
    with tempfile.TemporaryDirectory() as directory:
        benchmark_explain(table, directory)
    benchmark_diff(table, "identical, of 8 MB tensors", build_chain(16), 2**21, 0)
    benchmark_diff(table, "different by rounding, of 64 kB tensors", build_chain(128), 2**14, 2e-7)


if __name__ == "__main__":
    main()
