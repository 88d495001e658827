"""The routes through which `connect` reads recordings, so that it needs no access to the store."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tfdbg_broker.common import limits, tensors
from tfdbg_broker.errors import UserError
from tfdbg_broker.gateway.request_parsing import parse_request
from tfdbg_broker.gateway.responses import build_msgpack_response, check_response_size
from tfdbg_broker.gateway.views.lookups import get_entry
from tfdbg_broker.proto.control import BrokerState
from tfdbg_broker.proto.data_api import EventCursor, EventPage, RowRecord, RunRecord
from tfdbg_broker.proto.events import GraphPart
from tfdbg_broker.store import EntryInfo, Recording, Store

_PAGE_SIZE = 1_000
_MAX_INLINE_BYTES = 16 * limits.KIB  # a value up to this size is sent with its row, to save a round trip

_Offset = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class _RowQuery(Struct):
    recording: str | None = None
    row: _Offset = 0
    value: bool = False  # include the value regardless of its size


class _EventsQuery(Struct):
    recording: str | None = None
    graphs: _Offset = 0
    runs: _Offset = 0
    rows: _Offset = 0


def build_data_routes(store: Store, get_state: Callable[[], BrokerState]) -> list[Route]:
    """Build the `/data` routes, which read `store`. `get_state` identifies the connected clients."""

    def open_if_stored(recording_id: str | None) -> Recording | None:
        """Open `recording_id`, or return None if its client is connected but nothing is written yet."""
        state = get_state()
        try:
            return store.recording(recording_id)
        except UserError:
            if any(client.recording == recording_id for client in state.clients):
                return None
            raise

    def list_watchable_tensors(request: Request) -> Response:
        clients, recordings = get_state().clients, store.recordings
        connected_ids = [client.recording for client in clients if client.status in ("running", "paused")]
        selected = [recording for recording in recordings if recording.id in connected_ids] or recordings[-1:]
        return build_msgpack_response({recording.id: _get_op_types(recording) for recording in selected})

    def get_row(request: Request) -> Response:
        query = parse_request(_RowQuery, request.query_params)
        recording = store.recording(query.recording)
        entry = get_entry(recording, query.row)
        return build_msgpack_response(_build_row_record(recording, entry, with_value=query.value))

    def get_end_cursor(request: Request) -> Response:
        recording = open_if_stored(request.query_params.get("recording"))
        if recording is None:
            return build_msgpack_response(EventCursor())
        cursor = EventCursor(len(recording.graph_parts), recording.run_count, recording.rows)
        return build_msgpack_response(cursor)

    def get_events(request: Request) -> Response:
        query = parse_request(_EventsQuery, request.query_params)
        cursor, recording = EventCursor(query.graphs, query.runs, query.rows), open_if_stored(query.recording)
        if recording is None:
            return build_msgpack_response(EventPage([], cursor, has_more=False, live=True))
        return build_msgpack_response(_read_event_page(recording, cursor))

    handlers = {
        "tensors": list_watchable_tensors,
        "row": get_row,
        "end": get_end_cursor,
        "events": get_events,
    }
    return [Route(f"/data/{name}", handler) for name, handler in handlers.items()]


def _get_op_types(recording: Recording) -> dict[str, str]:
    """Map each watchable or already observed tensor of `recording` to its op type."""
    nodes = recording.graph.nodes
    op_types = {name: node.op for name, node in recording.graph.get_watchable_tensors().items()}
    for name in recording.tensors:
        node = nodes.get(tensors.get_node_name(name))
        op_types.setdefault(name, node.op if node else "")
    return op_types


def _read_event_page(recording: Recording, cursor: EventCursor) -> EventPage:
    """Read the page of events that follows `cursor` in `recording`.

    It has all new graph parts, and up to `_PAGE_SIZE` run starts and entries in their order.
    """
    is_live, row_count, run_count = recording.status == "live", recording.rows, recording.run_count
    parts = recording.graph_parts
    items: list[GraphPart | RunRecord | RowRecord] = [
        GraphPart(part.graph, part.nodes) for part in parts[cursor.graphs :]
    ]
    entries = iter(recording.entries(range(cursor.rows, min(row_count, cursor.rows + _PAGE_SIZE))))
    run, row = cursor.runs, cursor.rows
    next_run = recording.run(run) if run < run_count else None
    for _ in range(_PAGE_SIZE):
        if next_run is not None and next_run.first_row <= row:
            items.append(RunRecord(run, next_run.kind))
            run += 1
            next_run = recording.run(run) if run < run_count else None
        elif (entry := next(entries, None)) is not None:
            items.append(_build_row_record(recording, entry, with_value=False))
            row += 1
        else:
            break
    has_more = row < row_count or run < run_count
    return EventPage(items, EventCursor(len(parts), run, row), has_more=has_more, live=is_live)


def _build_row_record(recording: Recording, entry: EntryInfo, with_value: bool) -> RowRecord:
    """Describe `entry` of `recording`. Include its value if `with_value` is set, or if the value is small."""
    byte_count = math.prod(entry.shape) * tensors.get_numpy_dtype(entry.dtype).itemsize
    kept, data = entry.state == "kept", None
    if with_value:
        check_response_size(byte_count)
        data = tensors.encode(recording.value(entry.row))
    elif kept and byte_count <= _MAX_INLINE_BYTES and entry.dtype not in tensors.TEXT_DTYPES:
        with suppress(UserError):  # evicted since, or corrupt: a request for the value reports which
            data = tensors.encode(recording.value(entry.row))
    watch = entry.watch
    return RowRecord(
        entry.row, entry.run, watch.tensor, watch.device, entry.dtype, entry.shape, entry.health, kept, data
    )
