"""The request and response types of the view routes, from which the page's TypeScript types are generated.

An array is sent flat, as a MessagePack extension. Its alias names the typed array that the page decodes.
"""

from enum import IntEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from tfdbg_broker.analysis.explain.results import Explanation
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.proto.control import Rule
from tfdbg_broker.proto.events import Health, Role, RunKind

Float64Array = Annotated[Array, Meta(extra_json_schema={"tsType": "Float64Array"})]
Int32Array = Annotated[Array, Meta(extra_json_schema={"tsType": "Int32Array"})]
Uint8Array = Annotated[Array, Meta(extra_json_schema={"tsType": "Uint8Array"})]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class NodeFlag(IntEnum):
    """The bits of `GraphColumns.flags`."""

    BACKWARD = 1  # part of the backward pass, or of the update that follows it
    HAS_NOTE = 2
    WEIGHT = 4
    FEED = 8
    DIFFERENTIATED = 16  # the forward op of a backward op
    TRAINED = 32  # a weight that has a gradient


class PolicyFlag(IntEnum):
    """The bits that describe the policy's effect on a node."""

    WATCHABLE = 1
    WATCHED = 2
    BREAKPOINT = 4
    HEALTH = 8


class HealthFlag(IntEnum):
    """The bits that describe a block of elements or a range of runs."""

    NAN = 1
    NEG_INF = 2
    POS_INF = 4
    OBSERVED = 8


class RecordingRequest(Struct, kw_only=True):
    """The base of all view requests. `recording` defaults to the last one in the store."""

    recording: str | None = None


class CursorRequest(RecordingRequest):
    """A time cursor: the entry at `row`, else the end of `run`, else the latest run."""

    run: Int64 | None = None
    row: Int64 | None = None


class FrameRequest(CursorRequest):
    """Requests the state of a recording at the cursor."""

    watch_offset: Int64 = 0  # the number of watches that the page already has


class StatisticsRequest(CursorRequest):
    """Requests the statistics of `scopes` at the cursor."""

    scopes: tuple[str, ...] = ()


class PolicyFlagsRequest(RecordingRequest):
    """Requests the effect of `rules`, or by default of the broker's rules, on each node."""

    rules: tuple[Rule, ...] | None = None


class NodeFilterRequest(RecordingRequest):
    """Requests the nodes whose name or op type matches the regular expression `pattern`."""

    pattern: str = ""
    by: str = "name"  # or "op"


class MembershipRequest(RecordingRequest):
    """Requests which nodes belong to `graphs`."""

    graphs: tuple[str, ...] = ()


class NodeRequest(RecordingRequest):
    """Requests the details of the node `name`, with the call stack that it had in a run of `graphs`."""

    name: str = ""
    graphs: tuple[str, ...] = ()


class SourceRequest(RecordingRequest):
    """Requests the recorded source file `path`."""

    path: str = ""


class SeriesRequest(RecordingRequest):
    """Requests the series that were reported in `scope`."""

    scope: str = ""


class EntryRequest(RecordingRequest, kw_only=True):
    """Identifies the entry at `row`, and through it a watch."""

    row: Int64


class SelectionRequest(EntryRequest, kw_only=True):
    """Selects entries of a watch by `time`, and elements of each by `slice`."""

    time: str = ""
    slice: str = ""


class CardRequest(SelectionRequest, kw_only=True):
    """Requests a drawing of a selection that fits `width` by `height` pixels."""

    view: str = ""  # auto, tiles, rgb, grid, histogram or health
    width: Int64 = 0
    height: Int64 = 0
    axes: str = ""  # "y,x": the vertical and horizontal axes of an image
    at: str = ""  # the comma-separated index of the element to mark in a grid
    top: Int64 | None = None  # the first visible row and column of a grid
    left: Int64 | None = None
    subtract_recording: str = ""  # with `subtract_row`, an entry to subtract from the selected one
    subtract_row: Int64 | None = None


class PreviewsRequest(RecordingRequest):
    """Requests the first elements of the entries at `rows`."""

    rows: tuple[int, ...] = ()


class SeekRequest(RecordingRequest, kw_only=True):
    """Requests the first or `last` row in `start:stop` that a breakpoint or a condition matches."""

    rules: tuple[Rule, ...]
    conditions: tuple[str, ...]
    last: bool
    start: int = 0
    stop: int | None = None


class DiffRequest(RecordingRequest):
    """Requests a comparison with the recording `other`. The tolerances are text as the user typed it."""

    other: str = ""
    rtol: str = ""
    atol: str = ""


class Labels(Struct):
    """A dictionary-encoded text column: item `i` is `names[indexes[i]]`."""

    names: list[str]
    indexes: Int32Array


class RecordingInfo(Struct, kw_only=True):
    """The identity and size of a recording."""

    id: str
    label: str
    client: str
    started: float
    status: str
    rank: int | None
    runs: int
    rows: int
    version: int


class NoticeInfo(Struct):
    """A notice of a recording, and how often it occurred."""

    code: str
    text: str
    count: int


class EntryFormat(Struct, kw_only=True):
    """The properties that many entries share."""

    dtype: str
    shape: tuple[int, ...]
    absent: str  # why there is no value; empty when there is one
    inferred: bool


class WatchColumns(Struct, kw_only=True):
    """The latest entry of each watch at the cursor, in columns. `row` and `run` are -1 without one."""

    row: Float64Array
    run: Int32Array
    count: Float64Array
    health: Float64Array
    form: Int32Array  # an index into `forms`
    forms: list[EntryFormat]


class NewWatches(Struct):
    """The watches from `FrameRequest.watch_offset` on, in columns."""

    tensors: list[str]
    devices: Labels
    debug_ops: Labels


class RunKindCount(Struct):
    """The number of runs of one kind up to the cursor."""

    kind: RunKind
    count: int


class RunStrip(Struct):
    """The `HealthFlag` bits of all runs, in bins."""

    runs_per_bin: int
    flags: Uint8Array


class ReportedValue(Struct):
    """The latest value of a reported series at the cursor. `run` is -1 before its first value."""

    scope: str
    name: str
    run: int
    value: float


class FrameResponse(Struct, kw_only=True):
    """The state of a recording at the cursor."""

    recording: RecordingInfo
    notices: list[NoticeInfo]
    exception_count: int
    modified_sources: list[str]  # the source files that were edited after their import
    graph_version: str
    run: int
    row: int
    current: int  # the watch of the entry at the cursor; -1 at the end of a run
    kind: int  # the index in `kinds` of the cursor's run; -1 before the first run
    kinds: list[RunKindCount]
    strip: RunStrip
    new_watches: NewWatches
    snapshot: WatchColumns
    reports: list[ReportedValue]


class GraphColumns(Struct, kw_only=True):
    """The merged graph, in columns. Other responses identify a node by its index in `names`."""

    version: str
    names: list[str]
    ops: Labels
    devices: Labels
    scopes: Labels
    flags: Uint8Array
    input_starts: Int32Array  # the inputs of node `i` are `input_nodes[input_starts[i]:input_starts[i + 1]]`
    input_nodes: Int32Array
    files: list[str]


class MissingNodes(Struct):
    """The number of nodes that the program created and no run contains, and the first of their names."""

    count: int
    first: list[str]


class StackFrame(Struct):
    """A frame of a call stack, with the text of its line."""

    file: str
    line: int
    function: str
    user: bool
    text: str


class NodeDetails(Struct, kw_only=True):
    """The properties, neighbours and source location of a node."""

    name: str
    op: str | None  # None if the graph lacks the node
    device: str
    role: Role
    note: str | None
    optimized: bool  # `note` is about TensorFlow's optimizer, which a ConfigProto can disable
    weight: str | None
    forward: str | None
    backward: list[str]
    inputs: tuple[str, ...]
    control_inputs: tuple[str, ...]
    consumers: list[str]
    line: StackFrame | None
    library_frame: StackFrame | None  # the op's line in an installed package's model code
    stack: list[StackFrame]


class SourceText(Struct):
    """A source file, and the nodes that each line created. `lines` is None if it was not recorded."""

    path: str
    lines: list[str] | None
    nodes: dict[int, list[str]]


class ScopeStatistics(Struct, omit_defaults=True):
    """The combined health of the tensors in a scope, by category."""

    weight: Health | None = None
    activation: Health | None = None
    gradient: Health | None = None


AxisSource = int | Literal["run", "entry", "new"]


class Axis(Struct):
    """One axis of a downsampled array. Block `i` covers the original indexes `first[i]` to `last[i]`."""

    # The tensor's axis; "new" if None added it; for time, "run", or "entry" if a run has several entries.
    source: AxisSource
    step: int  # the number of indexes per block
    first: Float64Array
    last: Float64Array
    rows: Float64Array | None = None  # on a time axis, the entry that represents each block


class Blocks(Struct):
    """The finite minimum, the finite maximum and the `HealthFlag` bits of each block of an array."""

    axes: list[Axis]
    low: Float64Array
    high: Float64Array
    flags: Uint8Array
    texts: list[str] | None = None  # the text of each element, if float64 cannot represent it


class ImageLayout(Struct):
    """The vertical, horizontal and color axes of an image, and the number of tiles per row."""

    y: int
    x: int
    color: int | None
    columns: int = 1


class ReportedSeries(Struct):
    """A downsampled reported series."""

    name: str
    blocks: Blocks


class NumberDrawing(Struct, tag="number"):
    """A scalar."""

    text: str


class LineDrawing(Struct, tag="line"):
    """An array of rank 1."""

    blocks: Blocks


class ImageDrawing(Struct, tag="image"):
    """An array of rank 2 or more."""

    blocks: Blocks
    layout: ImageLayout


class HistogramDrawing(Struct, tag="histogram"):
    """The distribution of the finite elements."""

    edges: Float64Array
    counts: Float64Array


class GridDrawing(Struct, tag="grid", kw_only=True):
    """A window of the elements as text. The last axis is horizontal, and all others are vertical."""

    top: int
    left: int
    height: int  # of the whole grid, in cells
    width: int
    row_labels: list[str]
    column_labels: list[str]
    cells: list[list[str]]
    marked: tuple[int, int] | None  # the row and column of `CardRequest.at`


class HealthDrawing(Struct, tag="health"):
    """The minimum, mean and maximum of a tensor over time."""

    blocks: Blocks
    mean: Float64Array


class AbsentDrawing(Struct, tag="absent"):
    """The reason why the requested drawing is unavailable, and a substitute if there is one."""

    text: str
    fallback: "HealthDrawing | AbsentDrawing | None" = None


Drawing = (
    AbsentDrawing
    | NumberDrawing
    | LineDrawing
    | ImageDrawing
    | HistogramDrawing
    | GridDrawing
    | HealthDrawing
)


class CardResponse(Struct):
    """The contents of a tensor card."""

    dtype: str
    fixed: list[int | None]  # for each axis of the tensor, the index that the slice fixed, if any
    notes: list[str]
    drawing: Drawing


class Preview(Struct):
    """The first elements of an entry, as text."""

    watch: int
    row: int
    text: str


class FirstNonFinite(Struct):
    """The first entry of a watch that meets the condition `kind`."""

    row: int
    kind: Literal["nan", "bad"]
    index: tuple[int, ...] | None  # of the first such element; None if the value was not kept


class ExplainResponse(Explanation, kw_only=True):
    """The result of `explain`, extended for the page."""

    overwritten: list[int]  # the rows of findings whose tensor has a later entry in the same run
