"""Seeded recordings, compared with the events that made them."""

import numpy as np
import pytest

from tests.unit.store.model import (
    ID,
    assert_matches_events,
    assert_zarr_matches_events,
    generate_batches,
    write_batches,
)
from tfdbg_broker.proto.events import RecordingOpened
from tfdbg_broker.store import maintenance, open_store

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.mark.parametrize("seed", range(12))
def test_recording_matches_written_events(path, seed):
    batches, store, snapshots = generate_batches(seed), open_store(path), []
    write_batches(
        path, batches, commit_interval=1 + seed % 4, on_commit=lambda _: snapshots.append(store.recording())
    )
    for snapshot in [snapshots[len(snapshots) // 2], snapshots[-1]]:
        assert_matches_events(snapshot, batches)
    assert_zarr_matches_events(path, batches)


@pytest.mark.parametrize("seed", range(100, 110))
def test_writer_resumes_from_any_commit(path, seed):
    batches, random = generate_batches(seed), np.random.default_rng(seed)
    # A client that reconnects reopens a finalized recording.
    for index in sorted(random.integers(2, len(batches) - 1, 2), reverse=True):
        batches[index:index] = [batches[-1], [RecordingOpened("again.py", "stock", 1.8e9)]]
    for stop in sorted(random.integers(1, len(batches), 3)):
        write_batches(path, batches, commit_interval=3, stop=int(stop))
    assert_matches_events(write_batches(path, batches, commit_interval=3), batches)
    assert_zarr_matches_events(path, batches)


@pytest.mark.parametrize("seed", range(200, 204))
def test_compaction_preserves_all_values(path, seed):
    batches = generate_batches(seed, runs=20)
    before = write_batches(path, batches, commit_interval=5)
    maintenance.compact_recording(open_store(path), before)
    assert_matches_events(before, batches)
    assert_matches_events(open_store(path).recording(ID), batches)
    assert_zarr_matches_events(path, batches)
