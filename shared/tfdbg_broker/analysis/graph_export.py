"""Exports the graph as plain data, with one run's statistics on its tensors and scopes."""

import math

import numpy as np

from tfdbg_broker.analysis.scope_statistics import STATISTICS, Statistic, compute_scope_statistics
from tfdbg_broker.common.tensors import get_node_name
from tfdbg_broker.errors import UserError
from tfdbg_broker.graph import get_scope
from tfdbg_broker.health import FIELDS, NOT_OBSERVED, get_counts, get_statistics
from tfdbg_broker.proto.events import Health, Node
from tfdbg_broker.store import Recording


def _export_health(health: Health) -> dict[str, float | None] | None:
    """Return the fields of `health`, with None for each unobserved one, or None if none was observed."""
    counts = [count if count >= 0 else None for count in get_counts(health)]
    statistics = [None if math.isnan(value) else value for value in get_statistics(health)]
    fields = dict(zip(FIELDS, [*counts, *statistics], strict=True))
    return None if health.nan == NOT_OBSERVED and not any(counts) else fields


def _export_node(recording: Recording, node: Node, tensors: list[dict[str, object]]) -> dict[str, object]:
    frame = recording.graph.line(node)
    fields = {name: getattr(node, name) for name in Node.__struct_fields__}
    location = {"file": frame and frame.file, "line": frame and frame.line}
    return fields | {"scope": get_scope(node), **location, "tensors": tensors}


def export_graph(recording: Recording, run: int | None = None) -> dict[str, object]:
    """Export the graph of `recording` with each tensor's latest entry up to `run`, by default the last."""
    run_count = recording.run_count
    if run is not None and not -run_count <= run < run_count:
        raise UserError(f"there is no run {run}: the recording has {run_count:,}")
    run = run_count - 1 if run is None else run % run_count
    _, latest_rows = recording.count_entries_by_watch(
        recording.run(run + 1).first_row if run + 1 < run_count else None
    )
    rows = np.sort(latest_rows[latest_rows >= 0])
    graph = recording.graph

    tensors: dict[str, list[dict[str, object]]] = {name: [] for name in graph.nodes}
    for entry in recording.entries(rows):
        tensor: dict[str, object] = {
            "name": entry.watch.tensor,
            "device": entry.watch.device,
            "run": entry.run,
        }
        tensor |= {
            "dtype": entry.dtype,
            "shape": entry.shape,
            "health": entry.health and _export_health(entry.health),
        }
        tensors.get(get_node_name(entry.watch.tensor), []).append(tensor)

    statistics: dict[str, dict[Statistic, object]] = {
        name: dict.fromkeys(STATISTICS) for name in graph.scopes
    }
    for name, healths in compute_scope_statistics(recording, rows).items():
        statistics[name].update({statistic: _export_health(health) for statistic, health in healths.items()})
    reports = []
    latest_reports: dict[str, dict[str, float]] = {}
    for series in recording.reports.values():
        is_included = series.runs <= run
        runs, values = series.runs[is_included].tolist(), series.values[is_included].tolist()
        reports.append({"scope": series.scope, "name": series.name, "runs": runs, "values": values})
        if values:
            latest_reports.setdefault(series.scope, {})[series.name] = values[-1]
    return {
        "recording": recording.id,
        "run": run if run_count else None,
        "nodes": [_export_node(recording, node, tensors[name]) for name, node in graph.nodes.items()],
        "edges": [edge._asdict() for edge in graph.edges],
        "scopes": [
            {field: getattr(scope, field) for field in scope.__struct_fields__}
            | {"statistics": statistics[name], "reports": latest_reports.get(name, {})}
            for name, scope in graph.scopes.items()
        ],
        "reports": reports,
    }
