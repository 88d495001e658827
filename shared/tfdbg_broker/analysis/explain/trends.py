"""Computes how the statistics of an op's inputs changed in the runs before it produced a non-finite value."""

from typing import NamedTuple

import numpy as np

from tfdbg_broker.analysis.dataflow.run_dataflow import (
    TensorInstance,
    get_preferred_watches,
    iter_earlier_rows,
)
from tfdbg_broker.analysis.explain.backward_trace import OriginTracer
from tfdbg_broker.analysis.explain.causes import Fault, NumericalCause, get_magnitude
from tfdbg_broker.analysis.explain.results import Trend
from tfdbg_broker.analysis.phrases import format_number
from tfdbg_broker.store import Recording

MAX_TREND_RUNS = 200
_DRIFT_FACTOR = 4  # a statistic has drifted when it changed by this factor, or crossed zero
_MAX_CANDIDATE_INPUTS = 3  # inputs examined when the cause names none
_MAX_SOURCE_HOPS = 300
_GROWTH_ADVICE = {
    "weight": "The weights were diverging: lower the learning rate, or clip the gradients.",
    "feed": "The magnitude of the data increased: scale or clip it.",
}


class _RunStatistics(NamedTuple):
    runs: list[int]
    minima: list[float]
    maxima: list[float]
    zero_counts: list[float]


def compute_trends(
    tracer: OriginTracer, inputs: list[TensorInstance], cause: NumericalCause | None
) -> tuple[list[Trend], str]:
    """Return the trends of the `inputs` that are relevant to `cause`, and advice if they explain it.

    For an overflow, `tracer` also follows the operand back to a weight or a feed that may have grown.
    """
    recording = tracer.recording
    if cause is None:
        candidates = dict.fromkeys(inputs[:_MAX_CANDIDATE_INPUTS])
        trends = [_compute_trend(recording, source, "large", source.tensor) for source in candidates]
        return [trend for trend in trends if trend and _has_drifted(trend.values[0], trend.values[-1])], ""
    if cause.fault == "unknown" or cause.input_index >= len(inputs):
        return [], ""
    operand = inputs[cause.input_index]
    operand_trends = list(filter(None, [_compute_trend(recording, operand, cause.fault, operand.tensor)]))
    if cause.fault != "large":
        return operand_trends, ""
    source = _find_largest_source(tracer, operand)
    node = tracer.get_node(source)
    if node.role not in _GROWTH_ADVICE:
        return operand_trends, ""
    subject = (
        f"the weight {node.weight or node.name}" if node.role == "weight" else f"the input {source.tensor}"
    )
    source_trend = _compute_trend(recording, source, "large", subject)
    if source_trend is None or not has_grown(source_trend):
        return operand_trends, ""
    return [*(operand_trends if source != operand else []), source_trend], _GROWTH_ADVICE[node.role]


def has_grown(trend: Trend) -> bool:
    """Return whether the magnitude of the extremum in `trend` increased by more than the drift factor."""
    return trend.statistic != "zero" and abs(trend.values[-1]) > _DRIFT_FACTOR * abs(trend.values[0])


def _find_largest_source(tracer: OriginTracer, instance: TensorInstance) -> TensorInstance:
    """Follow the input of largest magnitude from `instance` back to a weight or a feed, using `tracer`."""
    for _ in range(_MAX_SOURCE_HOPS):
        dataflow = tracer.get_dataflow(instance.run)
        inputs = [
            source for source in dataflow.get_inputs(instance) if dataflow.may_be_nonfinite(source.tensor)
        ]
        if dataflow.get_node(instance.tensor).role in _GROWTH_ADVICE or not inputs:
            break
        instance = max(inputs, key=lambda source: get_magnitude(tracer.get_health(source)))
    return instance


def _read_statistics(recording: Recording, instance: TensorInstance) -> _RunStatistics:
    """Read the statistics of the latest runs of `recording` up to `instance`, combining loop iterations."""
    batches, watches = [], get_preferred_watches(recording, instance.tensor)
    for rows in iter_earlier_rows(recording, watches, (instance.row or 0) + 1):
        batches.append(rows)
        if recording.index.take("run", rows[:1])[0] < instance.run - MAX_TREND_RUNS:
            break
    columns = recording.index.select_rows(np.concatenate(batches[::-1]))
    runs, groups = np.unique(columns["run"], return_inverse=True)
    minima, maxima = np.full(len(runs), np.nan), np.full(len(runs), np.nan)
    np.fmin.at(minima, groups, columns["min"])
    np.fmax.at(maxima, groups, columns["max"])
    selected = np.flatnonzero(~np.isnan(minima))[-MAX_TREND_RUNS:]
    zero_counts = np.bincount(groups, columns["zero"])
    return _RunStatistics(*(column[selected].tolist() for column in (runs, minima, maxima, zero_counts)))


def _has_drifted(before: float, after: float) -> bool:
    smaller, larger = sorted((abs(before), abs(after)))
    return before * after < 0 or larger > _DRIFT_FACTOR * smaller


def _compute_trend(
    recording: Recording, instance: TensorInstance, fault: Fault, subject: str
) -> Trend | None:
    """Compute the trend of `instance` in `recording` that is relevant to `fault`.

    `subject` names it in the text. Return None if the statistic is constant, or there is no earlier run.
    """
    if instance.row is None:
        return None
    runs, minima, maxima, zero_counts = _read_statistics(recording, instance)
    if len(runs) < 2 or runs[-1] != instance.run:
        return None
    if fault == "zero" and minima[-1] < 0 < maxima[-1]:
        if any(zero_counts[:-1]):
            return None
        text = (
            f"From run {runs[0]} on, {subject} had no zero; in run {runs[-1]} it had {zero_counts[-1]:,.0f}."
        )
        return Trend(instance.tensor, "zero", runs, zero_counts, text)
    uses_maximum = minima[-1] < 0 if fault == "zero" else fault != "negative" and maxima[-1] > -minima[-1]
    values = maxima if uses_maximum else minima
    if min(values) == max(values):
        return None
    text = f"The {'maximum' if uses_maximum else 'minimum'} of {subject} {_describe_change(runs, values)}."
    return Trend(instance.tensor, "max" if uses_maximum else "min", runs, values, text)


def _describe_change(runs: list[int], values: list[float]) -> str:
    first, previous, last = values[0], values[-2], values[-1]
    earlier_minimum, earlier_maximum = min(values[:-1]), max(values[:-1])
    if (
        len(values) > 2
        and not _has_drifted(first, previous)
        and _has_drifted(previous, last)
        and abs(last - previous) > (earlier_maximum - earlier_minimum) / 2
    ):
        lower, upper = format_number(earlier_minimum), format_number(earlier_maximum)
        bounds = f"at {lower}" if lower == upper else f"between {lower} and {upper}"
        return f"stayed {bounds} from run {runs[0]}, then became {format_number(last)} in run {runs[-1]}"
    verb = "increased" if last > first else "decreased" if last < first else "went"
    text = f"{verb} from {format_number(first)} in run {runs[0]} to {format_number(last)} in run {runs[-1]}"
    return text + (f"; in run {runs[-2]} it was {format_number(previous)}" if len(values) > 2 else "")
