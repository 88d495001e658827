"""The MessagePack responses of the gateway's `api/data` routes, which `connect` reads."""

from msgspec import Struct

from tfdbg_broker.proto.events import GraphPart, Health, RunKind


class EventCursor(Struct, frozen=True):
    """The numbers of graphs, runs and rows of a recording that have been returned."""

    graphs: int = 0
    runs: int = 0
    rows: int = 0


class RunRecord(Struct, tag="Run"):
    """The start of a run."""

    run: int
    kind: RunKind


class RowRecord(Struct, tag="Row"):
    """One entry, with its value if that is stored and small enough."""

    row: int
    run: int
    tensor: str
    device: str
    dtype: str
    shape: tuple[int, ...]
    health: Health | None
    kept: bool
    data: memoryview | None  # None also for a kept value that is too large to include


class EventPage(Struct):
    """The next items of a recording, and the cursor after them."""

    items: list[GraphPart | RunRecord | RowRecord]
    cursor: EventCursor
    has_more: bool  # another page can be read immediately
    live: bool


# For each recording, the op type of every tensor that can be watched.
Watchable = dict[str, dict[str, str]]
