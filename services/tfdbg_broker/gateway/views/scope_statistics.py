"""The views of a scope: statistics at the cursor, and reported series."""

import numpy as np

from tfdbg_broker.analysis.scope_statistics import compute_scope_statistics
from tfdbg_broker.gateway.views.context import ViewContext
from tfdbg_broker.gateway.views.downsample import BlockReducer, compute_block_size, get_block_bounds
from tfdbg_broker.gateway.views.lookups import get_graph_version
from tfdbg_broker.gateway.views.schemas import (
    Axis,
    Blocks,
    ReportedSeries,
    ScopeStatistics,
    SeriesRequest,
    StatisticsRequest,
)

_MAX_SERIES_POINTS = 400


def get_scope_statistics(
    context: ViewContext, request: StatisticsRequest
) -> list[tuple[str, ScopeStatistics]]:
    """Return the statistics of `request.scopes` over the entries of `request.run`, up to `request.row`.

    `context` opens the recording and caches the statistics.
    """
    recording, run = context.open_recording(request), request.run
    by_scope = {}
    if run is not None and 0 <= run < recording.run_count:
        rows = recording.get_run_rows(run)
        rows = rows if request.row is None else rows[rows <= request.row]
        by_scope = context.scope_statistics.get_or_compute(
            (get_graph_version(recording), run, len(rows)), lambda: compute_scope_statistics(recording, rows)
        )
    statistics = []
    for scope in request.scopes:
        health = by_scope.get(scope, {})
        statistics.append(
            (scope, ScopeStatistics(health.get("weight"), health.get("activation"), health.get("gradient")))
        )
    return statistics


def get_scope_series(context: ViewContext, request: SeriesRequest) -> list[ReportedSeries]:
    """Return the non-empty series in `request.scope` of `request.recording` in `context`, downsampled."""
    downsampled = []
    for series in context.open_recording(request).reports.values():
        if series.scope == request.scope and (point_count := len(series.runs)):
            step = compute_block_size(point_count, _MAX_SERIES_POINTS)
            reducer = BlockReducer((point_count,), [step])
            reducer.add_values(np.arange(point_count), series.values)
            axis = Axis("run", step, *get_block_bounds(series.runs, step))
            blocks = Blocks([axis], reducer.low, reducer.high, reducer.flags)
            downsampled.append(ReportedSeries(series.name, blocks))
    return downsampled
