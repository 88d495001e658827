"""The views that search a recording for a row: the next stop, and the first non-finite value."""

from typing import Literal

import numpy as np

from tfdbg_broker.common.tensors import get_node_name
from tfdbg_broker.gateway.views.context import ViewContext
from tfdbg_broker.gateway.views.lookups import get_entry
from tfdbg_broker.gateway.views.schemas import EntryRequest, FirstNonFinite, SeekRequest
from tfdbg_broker.gateway.views.tensor.selection import to_real_array
from tfdbg_broker.health.conditions import parse_condition
from tfdbg_broker.policy.resolver import RuleResolver
from tfdbg_broker.proto.control import Policy
from tfdbg_broker.store import Recording
from tfdbg_broker.store.reader import queries

_NONFINITE_CONDITIONS: tuple[Literal["nan", "bad"], ...] = ("nan", "bad")  # in order of preference


def _find_breakpoint_row(recording: Recording, request: SeekRequest, start: int, stop: int) -> int | None:
    """Find the first row of `recording` in `start:stop` whose tensor has a breakpoint in `request.rules`.

    With `request.last`, find the last one.
    """
    resolver, nodes = RuleResolver(Policy(request.rules), recording.id), recording.graph.nodes

    def has_breakpoint(tensor: str) -> bool:
        node = nodes.get(get_node_name(tensor))
        return resolver.resolve(tensor, node.op if node else "")[1]

    watch_ids = [watch.id for watch in recording.watches if has_breakpoint(watch.tensor)]
    return queries.find_row(recording, watches=watch_ids, start=start, stop=stop, backwards=request.last)


def find_stop_row(context: ViewContext, request: SeekRequest) -> int | None:
    """Find the first or last row in the range of `request` at which a live client would have paused.

    `context` opens the recording, and explains it for a condition that checks whole runs.
    """
    recording = context.open_recording(request)
    conditions = [parse_condition(text) for text in request.conditions]
    start = max(request.start, 0)
    stop = recording.rows if request.stop is None else min(request.stop, recording.rows)
    if start >= stop:
        return None
    candidates = [_find_breakpoint_row(recording, request, start, stop)]
    for condition in conditions:
        if condition.is_run_check:
            findings = context.explain_recording(recording).findings
            candidates += [finding.row for finding in findings if finding.harmful]
        else:
            candidates.append(recording.find(condition, start, stop, request.last))
    rows = [row for row in candidates if row is not None and start <= row < stop]
    return (max if request.last else min)(rows, default=None)


def find_first_nonfinite(context: ViewContext, request: EntryRequest) -> FirstNonFinite | None:
    """Find the first NaN of the watch at `request.row`, or else its first non-finite value.

    The row is in `request.recording`, which `context` opens.
    """
    recording = context.open_recording(request)
    watch_id = get_entry(recording, request.row).watch.id
    for condition in _NONFINITE_CONDITIONS:
        row = recording.find(condition, watches=[watch_id])
        if row is None:
            continue
        index = None
        if recording.entry(row).state == "kept":
            value = to_real_array(recording.view(row))
            mask = np.isnan(value) if condition == "nan" else ~np.isfinite(value)
            index = tuple(map(int, np.unravel_index(mask.argmax(), value.shape)))
        return FirstNonFinite(row, condition, index)
    return None
