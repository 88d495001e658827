"""The result of `diff`. A `row` is an index into the recording's entries; None means not observed."""

from typing import Literal

from msgspec import Struct

from tfdbg_broker.proto.events import Health

DiffVerdict = Literal["same", "different", "inconclusive"]


class Growth(Struct, frozen=True):
    """The error of one tensor over runs, sampled when there are many."""

    tensor: str
    runs: list[int]
    errors: list[float]  # largest absolute difference; infinite where shapes or non-finite values differ
    by_health: bool = False  # some of them compare statistics, which understates the error


class Difference(Struct, kw_only=True):
    """One pair of entries that differ. The `other_` fields describe the second recording's entry."""

    tensor: str
    run: int
    row: int
    other_tensor: str
    other_run: int
    other_row: int
    op: str
    file: str | None = None
    line: int | None = None
    source: str | None = None
    other_file: str | None = None
    other_line: int | None = None
    other_source: str | None = None
    compared: Literal["values", "health", "shapes"]
    summary: str
    error: float | None = None  # largest absolute difference; None for shapes and text
    relative_error: float | None = None  # `error` divided by the largest finite magnitude in either
    count: int | None = None  # elements beyond the tolerance
    size: int | None = None
    index: tuple[int, ...] | None = None  # where the error is largest
    value: float | str | None = None  # the element at `index`, or the statistic that differs most
    other_value: float | str | None = None
    health: Health | None = None
    other_health: Health | None = None


class DivergentLine(Struct, frozen=True, kw_only=True):
    """A source line, and those of its ops that have no counterpart in the other recording."""

    nodes: list[str]  # views and fills last
    ops: list[str]  # the op type of each node
    scopes: list[str]
    file: str | None  # the user's line
    line: int | None
    source: str | None
    library_file: str | None  # the line of model code in an installed package that it called
    library_line: int | None
    library_source: str | None


class GraphDivergence(Struct, kw_only=True):
    """Where the two recordings ran different ops. The lines are in execution order."""

    summary: str
    lines: list[DivergentLine]
    other_lines: list[DivergentLine]
    # The first difference depends on one of these ops, so its own line is not the cause.
    precedes_difference: bool = False


class Unmatched(Struct):
    """What one recording has and the other does not."""

    tensors: list[str] = []
    runs: int = 0
    entries: int = 0  # of matched tensors in matched runs, as when a loop ran longer


class Comparison(Struct, kw_only=True):
    """The verdict on two recordings, with the first difference and the gaps."""

    recording: str
    other_recording: str
    verdict: DiffVerdict
    summary: str
    gaps: list[str] = []  # what was not observed or not compared; empty when the verdict is `same`
    first: Difference | None
    following: list[Difference] = []  # the next tensors that differ in the same run
    divergence: GraphDivergence | None = None
    growth: list[Growth] = []  # of the first tensor, then of the run's results
    renamed: dict[str, str] = {}  # tensors that were matched under another name
    unmatched: Unmatched
    other_unmatched: Unmatched
    by_values: int = 0  # pairs of entries that were compared, up to the first difference
    by_health: int = 0
    rtol: float
    atol: float | None  # None: it follows each tensor's magnitude
    notes: list[str] = []
