"""The events that make up a recording. Stock clients, probes and imports are all converted to them."""

from typing import Literal, NamedTuple

from msgspec import Struct, field


class Health(NamedTuple):
    """Counts of elements by kind, and statistics of the finite ones (NaN when there are none)."""

    nan: int
    neg_inf: int
    negative: int
    zero: int
    positive: int
    pos_inf: int
    min: float
    max: float
    mean: float
    std: float


# feed: an input of the run. weight: a variable, or a read of one. gradient: a weight's gradient.
# update: an op that writes a weight; its output, if it has one, is the weight afterwards.
Role = Literal["op", "feed", "weight", "gradient", "update"]

# What the variable of a weight or update node holds.
VariableKind = Literal["parameter", "buffer", "optimizer_state", "metric"]


class Node(Struct, omit_defaults=True, gc=False):
    """One op of a graph.

    Each of `inputs` is a tensor name with its slot, such as `dense/Relu:0`; a bare node name gives no edge.
    `outputs` has dtype names as strings. Data that enters a run has the `role` "feed".
    """

    name: str
    op: str
    device: str = ""
    inputs: tuple[str, ...] = ()  # tensor names, "node:slot"
    control_inputs: tuple[str, ...] = ()  # node names
    outputs: tuple[str | None, ...] = ()  # dtype of each slot; None where it cannot be watched
    scope: str | None = None  # "a/b"; None means the name up to its last slash
    role: Role = "op"
    weight: str | None = None  # the weight's node, for a read, gradient or update of it
    forward: str | None = None  # for a backward op, the node that it differentiates
    note: str | None = None  # shown to the user: fused ops, or a body that was not observed
    opaque: bool = False  # ops ran inside it that were not observed
    variable_kind: VariableKind | None = None  # None: not a variable, or the client does not state it


class Gate(Struct, array_like=True, frozen=True, gc=False):
    """One debug op that a stock client put on a tensor."""

    node: str  # as TensorFlow's runtime names it
    slot: int
    debug_op: str
    gated: bool
    tensor: str | None  # as the user sees it; None for an internal node that the runtime added


class Frame(Struct, array_like=True, frozen=True, gc=False):
    """One frame of a call stack."""

    file: str
    line: int
    function: str
    user: bool  # False inside a framework or another installed library


class Process(Struct, frozen=True):
    """A process on the broker's machine. The start time distinguishes it from a later one with its pid."""

    pid: int
    started: float


class RecordingOpened(Struct, tag="Opened"):
    """Begins a recording. Sent again, it replaces the description and marks the recording live."""

    label: str  # "train.py", "train.py (rank 1)"
    client: str  # "stock", "keras", "tensorflow", "torch", "import"
    started: float  # seconds since the epoch, like every time in this module
    host: str = ""
    identity: str = ""  # identifies the client when it reconnects
    processes: tuple[Process, ...] = ()
    # Recordings that overlap in time and share a key belong to one job. There is a key for the
    # launcher, the parent process and the distributed group, where each is known.
    job_keys: tuple[str, ...] = ()
    rank: int | None = None  # in the distributed group
    world_size: int | None = None  # of the distributed group


class GraphPart(Struct, tag="GraphPart"):
    """Adds nodes to the graph called `graph`, replacing those of the same name."""

    graph: str
    nodes: list[Node]
    gates: list[Gate] = []


class Stacks(Struct, tag="Stacks"):
    """The call stacks at which nodes were created. Replaces any earlier stack of those nodes."""

    frames: list[Frame]
    stacks: list[tuple[int, ...]]  # indices into `frames`, outermost first
    nodes: dict[str, int]  # node name to index into `stacks`
    graph: str = ""  # the graph whose runs have these stacks; empty when the client does not state it


class SourceFile(Struct, tag="SourceFile"):
    """The text of a file that a call stack refers to."""

    path: str
    lines: list[str]
    modified: bool = False  # the file was edited after its import, so `lines` may not be what ran


class RunKind(Struct, frozen=True):
    """The properties that runs with the same graphs, feeds and fetches share."""

    graphs: tuple[str, ...] = ()
    feeds: tuple[str, ...] = ()
    fetches: tuple[str, ...] = ()  # the run's results, such as the loss
    targets: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    phase: str = ""  # "train", "evaluate" or "predict", where the client knows


class RunStarted(Struct, tag="RunStarted"):
    """Begins a run."""

    run: int  # from 0, without gaps
    time: float
    kind: RunKind


class RunEnded(Struct, tag="RunEnded"):
    """Ends a run."""

    run: int
    time: float
    kind: RunKind | None = (
        None  # replaces the one given at the start: in eager code it is known only afterwards
    )
    complete: bool = True  # False when the client failed or died inside the run


class Entry(Struct, array_like=True, gc=False):
    """One observation of one tensor. Each becomes exactly one row of the recording's index."""

    tensor: str
    device: str
    run: int
    dtype: str  # a name from common.tensors
    shape: tuple[int, ...]
    data: memoryview | None = None  # as common.tensors encodes it; None when not kept
    health: Health | None = None  # None with numeric data: the store's writer computes it
    debug_op: str = "DebugIdentity"
    initialized: bool = True
    inferred: bool = False  # the client did not state the entry's run


class EntryBatch(Struct, tag="Entries"):
    """Consecutive entries."""

    entries: list[Entry]  # in execution order


class Report(Struct, tag="Report"):
    """Named scalars that the program reported for a run."""

    run: int
    scope: str
    values: dict[str, float]


class Notice(Struct, tag="Notice"):
    """A message for the user about the recording. Counts are summed by `code`, and the last text is kept."""

    code: str
    text: str
    count: int = 1


class OpInput(Struct, frozen=True):
    """One tensor argument of an op that raised an exception."""

    tensor: str | None  # None: it has no node in the graph
    dtype: str
    shape: tuple[int, ...]
    health: Health | None = None  # None: it could not be read


class ProgramException(Struct, tag="exception", frozen=True):
    """An exception that ended a run or the program. A program that catches one may record further runs."""

    type: str = field(name="exception_type")  # the class name; the key "type" holds the struct's tag
    message: str
    traceback: str  # as Python prints it
    run: int | None  # None: it was raised outside any run
    frames: tuple[Frame, ...] = ()  # where it was raised, or where `node` was created; outermost first
    node: str | None = None  # the graph node whose op raised it; None when Python code did
    op: str | None = None
    inputs: tuple[OpInput, ...] = ()


# finished: the client ended between runs. gone: it died inside one. interrupted: the broker stopped first.
# failed: an exception ended it, which the last ProgramException describes.
Outcome = Literal["finished", "gone", "interrupted", "failed"]


class RecordingClosed(Struct, tag="Closed"):
    """Ends a recording."""

    outcome: Outcome
    time: float


Event = (
    RecordingOpened
    | GraphPart
    | Stacks
    | SourceFile
    | RunStarted
    | RunEnded
    | EntryBatch
    | Report
    | Notice
    | ProgramException
    | RecordingClosed
)


class Position(Struct, frozen=True):
    """The last stored segment and batch. It is committed with the rows, so that a resend is detected."""

    epoch: str = ""  # new at each start of ingest
    sequence: int = 0
    batch: int = 0  # the number of a probe's last stored batch


class ResumableRecording(Struct):
    """The state that ingest needs to continue a recording after a restart: no client resends its graph."""

    recording: str
    opened: RecordingOpened
    position: Position
    run_count: int
    row_count: int
    kinds: list[RunKind]  # the most recently used last
    graphs: list[GraphPart]
    outcome: Outcome | None = None  # None if the recording was never closed
