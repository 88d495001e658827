"""The views of the recording list, and of one recording at the time cursor."""

import time
from typing import NamedTuple

import numpy as np

from tfdbg_broker.common.tensors import Array
from tfdbg_broker.gateway.views.context import ViewContext
from tfdbg_broker.gateway.views.lookups import encode_labels, get_graph_version
from tfdbg_broker.gateway.views.schemas import (
    CursorRequest,
    EntryFormat,
    FrameRequest,
    FrameResponse,
    NewWatches,
    NoticeInfo,
    RecordingInfo,
    RecordingRequest,
    ReportedValue,
    RunKindCount,
    WatchColumns,
)
from tfdbg_broker.health import UNOBSERVED
from tfdbg_broker.store import Recording
from tfdbg_broker.store.format.schema import NOT_KEPT
from tfdbg_broker.store.reader.summaries import summarize_recording
from tfdbg_broker.store.reader.value_states import VALUE_STATE_TEXTS

_MIN_OPEN_RUN_SECONDS = 2  # an unfinished run is shown once it is this old


class TimeCursor(NamedTuple):
    """A point in a recording."""

    run: int  # -1 before the first run
    stop: int  # the rows before this one are visible
    on_entry: bool  # False at the end of the run


def _select_latest_run(recording: Recording) -> int:
    """Return the last run of `recording`, or the previous one if the last has just started.

    A partial run makes the page flicker.
    """
    last_run = recording.run_count - 1
    if last_run <= 0:
        return last_run
    run = recording.run(last_run)
    is_recent = recording.status == "live" and time.time() - run.started < _MIN_OPEN_RUN_SECONDS
    return last_run - (run.ended is None and (is_recent or run.first_row == recording.rows))


def resolve_cursor(recording: Recording, request: CursorRequest) -> TimeCursor:
    """Convert `request.row` or `request.run` to a cursor, clamped to the extent of `recording`."""
    if request.row is not None and recording.rows:
        row = min(max(request.row, 0), recording.rows - 1)
        return TimeCursor(recording.entry(row).run, row + 1, True)
    last_run = recording.run_count - 1
    run = _select_latest_run(recording) if request.run is None else min(max(request.run, 0), last_run)
    return TimeCursor(run, recording.run(run + 1).first_row if run < last_run else recording.rows, False)


def count_entries_at_cursor(recording: Recording, cursor: TimeCursor) -> tuple[Array, Array]:
    """Return, for each watch of `recording`, its entry count at `cursor` and its last row or -1."""
    counts, rows = (np.array(column) for column in recording.count_entries_by_watch(cursor.stop))
    if not cursor.on_entry and cursor.stop < recording.rows:
        # A parameter server's entries may arrive after the next run has started.
        run_rows = recording.get_run_rows(cursor.run)
        late_rows = run_rows[run_rows >= cursor.stop]
        watch_ids = recording.index.take("watch", late_rows)
        np.add.at(counts, watch_ids, 1)
        np.maximum.at(rows, watch_ids, late_rows)
    return counts, rows


def _build_watch_columns(recording: Recording, cursor: TimeCursor) -> WatchColumns:
    counts, rows = count_entries_at_cursor(recording, cursor)
    has_entry = rows >= 0
    entry_rows = rows[has_entry]
    columns = recording.index.select_rows(entry_rows)
    bits = [
        columns["initialized"],
        columns["inferred"],
        columns["storage"] == NOT_KEPT,
        recording.index.get_kept_mask(entry_rows),
    ]
    # Entries with equal keys have the same `EntryFormat`, so only one of them is read.
    keys = columns["form"].astype(np.int64) * 16 + sum(bit * (1 << shift) for shift, bit in enumerate(bits))
    _, representatives, format_indexes = np.unique(keys, return_index=True, return_inverse=True)
    runs, forms = np.full(len(rows), -1, np.int32), np.zeros(len(rows), np.int32)
    health = np.tile(np.array(UNOBSERVED), (len(rows), 1))
    runs[has_entry], forms[has_entry] = columns["run"], format_indexes
    health[has_entry] = recording.index.read_health(entry_rows)
    formats = [
        EntryFormat(
            dtype=entry.dtype,
            shape=entry.shape,
            absent=VALUE_STATE_TEXTS[entry.state].label,
            inferred=entry.inferred,
        )
        for entry in recording.entries(entry_rows[representatives])
    ]
    return WatchColumns(row=rows, run=runs, count=counts, health=health, form=forms, forms=formats)


def _get_reported_values(recording: Recording, run: int) -> list[ReportedValue]:
    """Return the last value of each series reported in `recording`, up to and including `run`."""
    reports = []
    for series in recording.reports.values():
        indexes = np.flatnonzero(series.runs <= run)
        point = (series.runs[indexes[-1]], series.values[indexes[-1]]) if len(indexes) else (-1, np.nan)
        reports.append(ReportedValue(series.scope, series.name, *point))
    return reports


def _describe_recording(recording: Recording) -> RecordingInfo:
    summary = summarize_recording(recording)
    return RecordingInfo(
        id=summary.id,
        label=summary.label,
        client=summary.client,
        started=summary.started,
        status=summary.status,
        rank=summary.rank,
        runs=summary.run_count,
        rows=summary.entry_count,
        version=summary.version,
    )


def list_recordings(context: ViewContext, request: RecordingRequest) -> list[RecordingInfo]:
    """List all recordings of the store in `context`."""
    return [_describe_recording(recording) for recording in context.store.recordings]


def get_frame(context: ViewContext, request: FrameRequest) -> FrameResponse:
    """Return the state of `request.recording` in `context` at the cursor of `request`."""
    recording = context.open_recording(request)
    cursor = resolve_cursor(recording, request)
    kind_indexes = recording.runs.kind[: cursor.run + 1]
    kinds = recording.runs.kinds
    watches = recording.watches[request.watch_offset :]
    run_counts = np.bincount(kind_indexes, minlength=len(kinds)).tolist()
    return FrameResponse(
        recording=_describe_recording(recording),
        notices=[NoticeInfo(notice.code, notice.text, notice.count) for notice in recording.notices],
        exception_count=len(recording.exceptions),
        modified_sources=sorted(recording.modified_sources),
        graph_version=get_graph_version(recording),
        run=cursor.run,
        row=cursor.stop - 1,
        current=recording.entry(cursor.stop - 1).watch.id if cursor.on_entry else -1,
        kind=kind_indexes[-1] if len(kind_indexes) else -1,
        kinds=[RunKindCount(kind, count) for kind, count in zip(kinds, run_counts, strict=False)],
        strip=context.run_strips.get_strip(recording),
        new_watches=NewWatches(
            [watch.tensor for watch in watches],
            encode_labels([watch.device for watch in watches]),
            encode_labels([watch.debug_op for watch in watches]),
        ),
        snapshot=_build_watch_columns(recording, cursor),
        reports=_get_reported_values(recording, cursor.run),
    )
