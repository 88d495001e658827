"""Runs, graphs and values, in the order in which they were stored."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

from tfdbg_broker.common import tensors
from tfdbg_broker.proto.data_api import EventCursor, EventPage, RowRecord, RunRecord
from tfdbg_broker.proto.events import GraphPart, Health, Node
from tfdbg_broker.remote.connection import BrokerGone, GatewayConnection

_POLL_SECONDS = 1.0  # hints that a recording has grown may be dropped


@dataclass(frozen=True)
class RunEvent:
    """A run has started."""

    kind: ClassVar = "run"
    recording: str
    run: int
    feeds: tuple[str, ...]
    fetches: tuple[str, ...]
    targets: tuple[str, ...]
    devices: tuple[str, ...]


@dataclass(frozen=True)
class GraphEvent:
    """Nodes were added to the graph whose id is `graph`."""

    kind: ClassVar = "graph"
    recording: str
    graph: str
    nodes: list[Node] = field(repr=False)


class ValueEvent:
    """A watched tensor was computed. `kept` is False when only its health was stored."""

    kind: ClassVar = "value"

    def __init__(self, connection: GatewayConnection, recording: str, row: RowRecord) -> None:
        self.recording = recording
        self.row, self.run, self.tensor, self.device = row.row, row.run, row.tensor, row.device
        self.dtype, self.shape, self.kept = row.dtype, row.shape, row.kept
        self.health: Health | None = row.health
        self._connection, self._data = connection, row.data

    @cached_property
    def value(self) -> tensors.Array:
        """The tensor's value. Raises UserError, with the reason, if it was not kept."""
        data = self._data
        if data is None:
            data = self._connection.fetch_data(
                "row", RowRecord, recording=self.recording, row=self.row, value=1
            ).data
            assert data is not None
        return tensors.decode(self.dtype, self.shape, data).copy()

    def __repr__(self) -> str:
        return f"ValueEvent(run={self.run}, tensor={self.tensor!r}, {self.dtype}{list(self.shape)})"


Event = RunEvent | GraphEvent | ValueEvent


def stream_events(
    connection: GatewayConnection,
    cursors: dict[str, EventCursor],
    fixed_recordings: bool,
    timeout: float | None,
) -> Iterator[Event]:
    """Yield the events after `cursors`, and unless `fixed_recordings`, those of all other clients.

    Raise TimeoutError if `connection` delivers no event for `timeout` seconds.
    """
    ended: set[str] = set()
    last_event_time = time.monotonic()
    unread: set[str] = set()
    try:
        while True:
            message_count = connection.message_count
            if not fixed_recordings:
                for client in connection.state.clients:
                    cursors.setdefault(client.recording, EventCursor())
                    if client.status in ("running", "paused"):  # a probe can reconnect
                        ended.discard(client.recording)
            for recording in [recording for recording in cursors if recording not in ended]:
                cursor = cursors[recording]
                page = connection.fetch_data(
                    "events",
                    EventPage,
                    recording=recording,
                    graphs=cursor.graphs,
                    runs=cursor.runs,
                    rows=cursor.rows,
                )
                cursors[recording] = page.cursor
                for item in page.items:
                    yield _build_event(connection, recording, item)
                    last_event_time = time.monotonic()
                (unread.add if page.has_more else unread.discard)(recording)
                if not (page.has_more or page.live):
                    ended.add(recording)
            if fixed_recordings and ended == cursors.keys():
                return
            if not unread:
                _wait_for_update(connection, message_count, last_event_time, timeout)
    except BrokerGone as error:
        if unread:
            raise BrokerGone(
                f"{error} before all events were read: `open_store` has the remaining events"
            ) from None
        if connection.is_lost:
            raise


def _wait_for_update(
    connection: GatewayConnection, message_count: int, last_event_time: float, timeout: float | None
) -> None:
    remaining = _POLL_SECONDS if timeout is None else last_event_time + timeout - time.monotonic()
    if remaining <= 0:
        raise TimeoutError(f"nothing was stored for {timeout:g} s")
    connection.wait_for(
        lambda: connection.message_count != message_count or None, min(remaining, _POLL_SECONDS)
    )


def _build_event(
    connection: GatewayConnection, recording: str, item: GraphPart | RunRecord | RowRecord
) -> Event:
    if isinstance(item, RowRecord):
        return ValueEvent(connection, recording, item)
    if isinstance(item, GraphPart):
        return GraphEvent(recording, item.graph, item.nodes)
    kind = item.kind
    return RunEvent(recording, item.run, kind.feeds, kind.fetches, kind.targets, kind.devices)
