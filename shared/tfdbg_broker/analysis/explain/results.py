"""The result of `explain`. A `row` is an index into the recording's entries; None means not observed."""

from typing import Literal

from msgspec import Struct

from tfdbg_broker.proto.events import Health, OpInput

# op: computed from finite inputs. backward: the same, in the backward pass. constant: a literal value.
# feed: the input data contained it. weight: a weight held it, and no observed update wrote it.
# update: the write to a weight produced it. unseen: first observed here, but it may have originated earlier.
# collective: it was received from another rank, or a reduction across ranks produced it.
Origin = Literal["op", "backward", "constant", "feed", "weight", "update", "unseen", "collective"]
Harm = Literal["result", "weight", "gradient", "optimizer_state", "metric", "exception"]
ExplainVerdict = Literal["clean", "harm", "inconclusive"]


class PathStep(Struct, frozen=True):
    """One tensor in one run."""

    tensor: str
    op: str
    run: int
    row: int | None = None
    health: Health | None = None


class Element(Struct, frozen=True):
    """One non-finite element of a tensor."""

    index: tuple[int, ...]
    value: float
    inputs: tuple[float | None, ...] = ()  # of an elementwise op, in the order of `Finding.inputs`
    text: str = ""  # "Log(0) = -inf"


class LocatedStep(Struct, frozen=True):
    """A step with the line that created its op."""

    step: PathStep
    file: str | None = None
    line: int | None = None
    source: str | None = None


class Trend(Struct, frozen=True):
    """How one statistic of an input changed, up to and including the run of the finding."""

    tensor: str
    statistic: Literal["min", "max", "zero"]  # zero: the count of zeros
    runs: list[int]
    values: list[float]
    text: str


class SourceLocation(Struct, frozen=True):
    """One frame of a stack, with the text of its line where the recording has the file."""

    file: str
    line: int
    function: str
    source: str | None = None


class Finding(Struct, kw_only=True):
    """One origin of non-finite values."""

    recording: str = ""
    rank: int | None = None
    tensor: str
    op: str
    run: int
    row: int | None
    step: int | None = None  # the optimizer steps before this run; None: they cannot be counted
    phase: str | None = None
    layer: str | None = None  # the op's scope, or its forward op's
    file: str | None = None
    line: int | None = None
    function: str | None = None
    source: str | None = None  # the text of that line
    library_frame: SourceLocation | None = None  # the op's line in an installed package's model code
    harmful: bool | None  # None: its outcome was not observed, or its run has not ended
    reached: Harm | None = None
    origin: Origin
    summary: str  # one sentence: what happened here
    outcome: str  # one sentence: what it propagated to
    horizon: str | None = None  # what was not observed, such as unwatched inputs
    advice: str | None = None  # the usual fix for this kind of fault
    health: Health | None = None
    forward: str | None = None  # for a backward op, the node that it differentiates
    inputs: list[PathStep] = []
    elements: list[Element] = []  # the first few, where the value was kept
    path: list[PathStep] = []  # from here to what it reached, or to what absorbed it
    turned: LocatedStep | None = None  # the step of the path at which an infinity became NaN
    lead_up: list[Trend] = []
    bad_runs: int = 1  # runs in which this tensor had a non-finite value
    related: list[str] = []  # other tensors at which the same fault appears
    other_recordings: list[str] = []  # of the same job, with the same fault


class ExceptionReport(Struct, kw_only=True):
    """An exception of the program, with the op that raised it if one did."""

    recording: str
    rank: int | None = None
    type: str
    message: str
    traceback: str
    summary: str  # the type and one line of the message
    fatal: bool  # False: the program continued
    run: int | None = None
    step: int | None = None
    node: str | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    function: str | None = None
    source: str | None = None
    library_frame: SourceLocation | None = None
    inputs: list[OpInput] = []


class CoveredRecording(Struct, frozen=True):
    """One of the recordings that an explanation covers."""

    id: str
    label: str
    rank: int | None
    status: str
    run_count: int
    verdict: ExplainVerdict


class Explanation(Struct, kw_only=True):
    """The verdict on a recording or a job, with its findings, exceptions and gaps."""

    recording: str  # of a job, the one with the first finding or exception, or else the last
    verdict: ExplainVerdict
    summary: str
    findings: list[Finding]  # harmful ones by time, then those of unknown outcome, then harmless ones
    gaps: list[str] = []  # what was not observed and could hide harm; never empty when inconclusive
    exceptions: list[ExceptionReport] = []  # the last of each recording
    recordings: list[CoveredRecording] = []
    notes: list[str] = []  # limits of what was observed that do not affect the verdict

    @property
    def harmful(self) -> bool:
        """Whether any finding is harmful."""
        return any(finding.harmful for finding in self.findings)
