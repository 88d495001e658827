"""Timing helpers and the results table that the benchmarks share."""

import contextlib
import os
import platform
import statistics
import tempfile
import time

from tests.support.broker import Broker

ROUNDS = 5


def measure_median_seconds(function, repeats=9, warm_ups=1):
    """Return the median time of `repeats` calls of `function`, after `warm_ups` untimed calls."""
    times = []
    for _ in range(warm_ups + repeats):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm_ups:])


def compare_timers(timers, run_count, rounds=ROUNDS):
    """Run `timers` alternately for `rounds` rounds, and return the median result of each.

    A timer is called with `run_count`, and returns the seconds per run.
    """
    for timer in timers.values():
        timer(min(run_count, 3))
    results = [{name: timer(run_count) for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(result[name] for result in results) for name in timers}


@contextlib.contextmanager
def start_temporary_broker(*options):
    with tempfile.TemporaryDirectory() as directory, Broker(directory, *options) as broker:
        yield broker


def measure_step_seconds(step, step_count, drain=lambda: None):
    """Return the mean time of `step_count` calls of `step`, including one final call of `drain`."""
    started = time.perf_counter()
    for _ in range(step_count):
        step()
    drain()
    return (time.perf_counter() - started) / step_count


def format_duration(seconds):
    return f"{seconds:.3g} s" if abs(seconds) >= 1 else f"{seconds * 1000:.3g} ms"


class ResultTable:
    """Prints a Markdown table, one row per measurement."""

    def __init__(self, title):
        print(f"\n### {title}\n")
        print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
        print("| Measurement | Result | Baseline | Ratio |\n| --- | --- | --- | --- |", flush=True)

    def add_row(self, description, result, baseline="", ratio=""):
        print(f"| {description} | {result} | {baseline} | {ratio} |", flush=True)

    def add_time(self, description, seconds):
        self.add_row(description, format_duration(seconds))

    def add_comparison(self, description, seconds, baseline_name, baseline_seconds):
        baseline = f"{baseline_name}: {format_duration(baseline_seconds)}"
        self.add_row(
            description, format_duration(seconds), baseline, _format_ratio(seconds / baseline_seconds)
        )


def _format_ratio(ratio):
    return f"{1 / ratio:.3g}x faster" if 0 < ratio < 0.8 else f"{ratio:.3g}x its time"
