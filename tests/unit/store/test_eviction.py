"""Eviction under a disk budget."""

import numpy as np
import pytest

from tests.unit.store.model import (
    CLOSED,
    ID,
    OPENED,
    assert_bitwise_equal,
    assert_matches_events,
    assert_zarr_matches_events,
    build_entry,
    build_run_events,
    generate_batches,
    write_batches,
    write_runs,
)
from tfdbg_broker.store import ValueNotKept
from tfdbg_broker.store.maintenance import measure_disk_usage

BUDGET = 4_000_000


def generate_run_values(run, size, first_nonfinite_run):
    value = np.arange(size, dtype=np.float32) + run
    return {
        "x:0": value,
        "ragged:0": value[: size // 2 + run % 5],
        "constant:0": np.arange(100),
        "loss:0": np.float32(run if run < first_nonfinite_run else np.nan),
    }


def build_batches(runs):
    run_batches = [
        build_run_events(run, [build_entry(name, run, value) for name, value in values.items()])
        for run, values in enumerate(runs)
    ]
    return [[OPENED], *run_batches, [CLOSED]]


@pytest.mark.parametrize(
    ("size", "runs", "commit_interval", "restarts"),
    [(2000, 900, 20, ()), (80_000, 60, 1, (25, 45)), (9000, 300, 150, ())],
)
def test_eviction_respects_budget_and_keeps_latest_and_first_nonfinite_runs(
    path, size, runs, commit_interval, restarts
):
    first_nonfinite_run = runs // 3
    batches, sizes = (
        build_batches([generate_run_values(run, size, first_nonfinite_run) for run in range(runs)]),
        [],
    )
    for stop in (*restarts, None):
        recording = write_batches(
            path,
            batches,
            BUDGET,
            commit_interval=commit_interval,
            stop=stop,
            on_commit=lambda _: sizes.append(measure_disk_usage(path)),
        )
    assert sizes[-1] > BUDGET / 2 and max(sizes) <= BUDGET
    assert recording["x:0"].health["min"].tolist() == list(range(runs))
    for run in (first_nonfinite_run - 1, first_nonfinite_run, runs - 2, runs - 1):
        for name, value in generate_run_values(run, size, first_nonfinite_run).items():
            assert_bitwise_equal(recording[name][run], value)
    assert recording["x:0"].entry(0).state == "evicted"
    with pytest.raises(ValueNotKept, match=r"entry 0 .* was evicted"):
        recording["x:0"][0]
    assert_zarr_matches_events(path, batches)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("seed", range(300, 304))
def test_kept_values_match_events_after_eviction(path, seed):
    batches = generate_batches(seed, runs=40, watches=6)
    for run, batch in enumerate(batches[1:-1]):
        batch[1].entries.append(build_entry("large:0", run, np.full(2000, run)))
    for stop in (15, 30, None):
        recording = write_batches(path, batches, 1_100_000, commit_interval=3, stop=stop)
    assert recording.evicted
    assert_matches_events(recording, batches)
    assert_zarr_matches_events(path, batches)


def test_harmless_mask_does_not_displace_pin_of_later_nan(path):
    runs = [generate_run_values(run, 9000, 100) | {"mask:0": np.float32([0, -np.inf])} for run in range(300)]
    kept = write_runs(path, runs, BUDGET, commit_interval=10)["x:0"].kept
    assert kept[[0, 99, 100, 101, 299]].all() and not kept[[50, 150]].any()


def test_budget_affects_neither_fitting_nor_earlier_recordings(path):
    runs = [generate_run_values(run, 9000, 999) for run in range(150)]
    earlier = write_runs(path, runs, recording="earlier")
    recording = write_batches(path, batches := build_batches(runs[:20]), BUDGET)
    assert not recording.evicted and earlier.refreshed()["x:0"].kept.all()
    assert (
        measure_disk_usage(path / "recordings/earlier")
        > BUDGET
        > measure_disk_usage(path / "recordings" / ID)
    )
    assert_zarr_matches_events(path, batches)


def test_value_larger_than_budget_keeps_health_and_adds_notice(path):
    recording = write_runs(path, [{"huge:0": np.ones(BUDGET // 8), "small:0": np.int8(1)}], BUDGET)
    assert (recording["huge:0"].entry(0).state, recording["small:0"][0]) == ("evicted", 1)
    assert recording["huge:0"].health["positive"].tolist() == [BUDGET // 8]
    assert "too large for the disk budget" in recording.notices[0].text


def test_health_is_kept_when_it_alone_exceeds_budget(path):
    values = np.random.default_rng(0).random((400, 20, 3))
    recording = write_runs(
        path,
        [{f"t{watch}:0": value for watch, value in enumerate(run)} for run in values],
        600_000,
        commit_interval=50,
    )
    assert np.array_equal(recording["t3"].health["max"], values[:, 3].max(axis=1))
    assert "Raise --disk-budget" in recording.notices[0].text
