"""Exceptions in a recording, and the status `failed`."""

import json
import math

import numpy as np
import pytest

from tests.unit.store.model import CLOSED, ID, OPENED, build_entry, build_run_events, write_batches
from tfdbg_broker.proto.events import (
    Frame,
    Health,
    OpInput,
    ProgramException,
    RecordingClosed,
    RecordingOpened,
)
from tfdbg_broker.store import maintenance, open_store

HEALTH = Health(1, 0, 0, 0, 2**60, 0, -math.inf, math.inf, math.nan, 0.1)
CAUGHT = ProgramException("MemoryError", "", "Traceback", 0)
FINAL = ProgramException(
    "IndexError",
    "index <b>7</b>\x1b[2J\nis out of range",
    "Traceback (most recent call last):",
    1,
    (Frame("train.py", 12, "main", True),),
    "embedding",
    "aten.embedding",
    (OpInput("weight:0", "float32", (5, 2), HEALTH), OpInput(None, "int64", ())),
)
FIRST_RUN = build_run_events(0, [build_entry("x:0", 0, 1.0)])
FAILED = RecordingClosed("failed", 1.9e9)


def test_exceptions_round_trip_before_and_after_compaction(path):
    opened = RecordingOpened("train.py", "torch", 1.8e9, rank=3)
    recording = write_batches(path, [[opened], [*FIRST_RUN, *[CAUGHT] * 100], [FINAL, FAILED]])
    for line in (path / "recordings" / ID / "exceptions/c.0").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    maintenance.compact_recording(open_store(path), recording)
    for snapshot in (recording, open_store(path).recording()):
        assert (snapshot.status, snapshot.rank, snapshot.run_count) == ("failed", 3, 2)
        assert snapshot.exceptions[:-1] == [CAUGHT] * 100
        assert repr(snapshot.exception) == repr(FINAL)  # NaN is unequal to itself


def test_caught_exception_does_not_fail_recording(path):
    recording = write_batches(path, [[OPENED], [*FIRST_RUN, CAUGHT], [CLOSED]])
    assert (recording.status, recording.exceptions, recording.exception) == ("finished", [CAUGHT], None)
    assert "1 caught exception" in repr(recording)


def test_reprs_show_escaped_exception(path):
    recording = write_batches(path, [[OPENED], FIRST_RUN, [FINAL, FAILED]])
    store = open_store(path)
    for text in (repr(store), store._repr_html_(), repr(recording), recording._repr_html_()):
        assert "failed with IndexError in run 1" in text
    assert r"IndexError: index <b>7</b>\x1b[2J is out of range" in repr(recording)
    assert "index &lt;b&gt;7" in recording._repr_html_()


def test_reprs_count_entries_without_health(path):
    entries = [
        build_entry("x:0", 0, 1.0),
        build_entry("x:0", 0, 1.0, data=None),
        build_entry("n:0", 0, np.int8(1), data=None),
    ]
    recording = write_batches(path, [[OPENED], build_run_events(0, entries), [CLOSED]])
    assert "health not observed in 1 entry" in repr(recording)
    assert "health not observed in 1" in repr(recording["x:0"])
    assert "not observed" not in repr(recording["n:0"])
