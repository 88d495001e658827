"""Timelines as lazy arrays, computed by a worker in another process."""

import ml_dtypes
import numpy as np
import pytest
from distributed import Client

from tests.unit.store.model import (
    CLOSED,
    OPENED,
    assert_bitwise_equal,
    build_entry,
    build_run_events,
    write_batches,
    write_runs,
)
from tfdbg_broker.store import ShapesDiffer, ValueNotKept
from tfdbg_broker.store.reader import dask_array
from tfdbg_broker.store.writer.store_setup import create_store

HISTORY = np.random.default_rng(0).integers(0, 100, (12, 300, 100)).astype(np.float32)


@pytest.fixture(scope="module")
def client():
    with Client(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as dask_client:
        yield dask_client


@pytest.mark.parametrize(("block_bytes", "block"), [(400_000, (3, 300, 100)), (50_000, (1, 125, 100))])
def test_dask_array_reduces_block_by_block(client, tmp_path, monkeypatch, block_bytes, block):
    monkeypatch.setattr(dask_array, "_BLOCK_BYTES", block_bytes)
    monkeypatch.chdir(tmp_path)  # the worker keeps its own working directory
    array = write_runs(create_store("store"), [{"x:0": value} for value in HISTORY])["x:0"].to_dask()
    assert (array.shape, array.dtype, array.chunksize) == (HISTORY.shape, np.float32, block)
    assert_bitwise_equal(client.compute(array.sum(axis=0)).result(), HISTORY.sum(axis=0))
    for key in (np.s_[::-2, 7], np.s_[3:, 200:, [1, 5]], np.s_[5:5], np.s_[-1, -1, -1]):
        assert_bitwise_equal(array[key].compute(), HISTORY[key])


def test_dask_array_of_live_recording_computes_after_finalization(client, tmp_path):
    path, halves = create_store(tmp_path), HISTORY[:, 0].astype(ml_dtypes.bfloat16)
    runs = [
        build_run_events(
            run,
            [
                build_entry("half:0", run, halves[run]),
                build_entry("text:0", run, np.array([b"x" * run], object)),
            ],
        )
        for run in range(12)
    ]
    live = write_batches(path, [[OPENED], *runs])
    half, text = live["half:0"].to_dask(), live["text:0"].to_dask()
    write_batches(path, [[OPENED], *runs, [CLOSED]])
    assert_bitwise_equal(half.compute(), halves)
    assert text[3].compute().tolist() == [b"xxx"]


def test_to_dask_rejects_missing_and_ragged_entries_unless_excluded(client, tmp_path):
    entries = [
        build_entry("x:0", 0, [0, 0], data=None),
        *(build_entry("x:0", 0, [value] * (2 + value // 3)) for value in (1, 2, 3)),
    ]
    timeline = write_batches(create_store(tmp_path), [[OPENED], build_run_events(0, entries), [CLOSED]])[
        "x:0"
    ]
    with pytest.raises(ValueNotKept, match="entry 0"):
        timeline.to_dask()
    with pytest.raises(ShapesDiffer, match="entry 3"):
        timeline.to_dask(timeline.kept)
    assert timeline.to_dask(slice(1, 3)).compute().tolist() == [[1, 1], [2, 2]]
