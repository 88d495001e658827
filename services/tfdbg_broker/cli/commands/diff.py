"""`tfdbg-broker diff`: the first difference between two recordings."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from tfdbg_broker.analysis.diff import RTOL, diff
from tfdbg_broker.analysis.diff.graph_divergence import describe_ops
from tfdbg_broker.analysis.diff.results import Comparison, Difference, DivergentLine, Growth
from tfdbg_broker.analysis.phrases import format_names, format_number
from tfdbg_broker.cli.output.report import draw_sparkline, format_field, format_location, wrap_text
from tfdbg_broker.cli.output.terminal import (
    BOLD,
    DIM,
    GREEN,
    RED,
    YELLOW,
    apply_style,
    escape_text,
    format_table,
    print_json,
)
from tfdbg_broker.common.formatting import format_count
from tfdbg_broker.errors import UserError
from tfdbg_broker.store import Recording, open_store

_MAX_LISTED_NAMES = 6  # of renamed tensors or divergent lines; --json has all
_EXIT_CODES = {"same": 0, "different": 1, "inconclusive": 3}
_VERDICT_STYLES = {"same": GREEN, "different": RED, "inconclusive": YELLOW}


def configure_parser(parser: ArgumentParser) -> None:
    """Add the arguments of `diff` to `parser`."""
    parser.add_argument("store", metavar="STORE", help="a directory or a URL")
    parser.add_argument(
        "other",
        metavar="STORE",
        nargs="?",
        help="a second store (default: compare the last two recordings of the first)",
    )
    parser.add_argument(
        "--recording",
        action="append",
        default=[],
        help="an id, a position or a label from `ls`: give it once for each recording",
    )
    parser.add_argument("--rtol", type=float, default=RTOL, help=f"relative tolerance (default: {RTOL:g})")
    parser.add_argument(
        "--atol",
        type=float,
        help="absolute tolerance (default: a tenth of --rtol, and less for tensors below 1)",
    )
    parser.add_argument("--json", action="store_true", help="print strict JSON")


def run_command(arguments: Namespace) -> int:
    """Compare the recordings that `arguments` selects, and return the exit code of the verdict."""
    recordings = _open_recordings(arguments)
    comparison = diff(*recordings, rtol=arguments.rtol, atol=arguments.atol)
    if arguments.json:
        print_json(comparison)
    else:
        print("\n".join(_format_comparison(comparison, recordings)))
    return _EXIT_CODES[comparison.verdict]


def _open_recordings(arguments: Namespace) -> tuple[Recording, Recording]:
    if len(arguments.recording) > 2:
        raise UserError("diff compares two recordings, so give --recording at most twice")
    key, other_key = [*arguments.recording, None, None][:2]
    store = open_store(arguments.store)
    if arguments.other is not None:
        return store.recording(key), open_store(arguments.other).recording(other_key)
    if (count := len(store.recordings)) < 2:
        raise UserError(
            f"{arguments.store} has {format_count(count, 'recording')}: record again, or name a second store"
        )
    recording, other = store.recording(-2 if key is None else key), store.recording(other_key)
    if recording.id == other.id and other_key is None:
        raise UserError(f"recording {recording.id} would be compared with itself: give --recording twice")
    return recording, other


def _format_comparison(comparison: Comparison, recordings: tuple[Recording, Recording]) -> Iterator[str]:
    first, divergence = comparison.first, comparison.divergence
    yield wrap_text(comparison.summary, style=_VERDICT_STYLES[comparison.verdict])
    if first:
        yield wrap_text(first.summary, style=BOLD)
    yield ""
    for label, recording in zip(("First", "Second"), recordings, strict=True):
        yield format_field(
            label,
            [
                escape_text(
                    f"{recording.opened.label}, {format_count(recording.run_count, 'run')}, {recording.id}"
                )
            ],
        )
    if divergence:
        yield from _format_divergent_lines("first", divergence.lines)
        yield from _format_divergent_lines("second", divergence.other_lines)
    if first:
        yield from _format_difference(
            first, is_downstream=bool(divergence and divergence.precedes_difference)
        )
    for growth in comparison.growth:
        yield format_field("Growth", [draw_sparkline(growth.errors)], _format_growth(growth))
    if comparison.following:
        rows = [[difference.tensor, difference.summary] for difference in comparison.following]
        yield format_field("Next", format_table([], rows).split("\n"))
    if comparison.renamed:
        pairs = [f"{name} as {other}" for name, other in comparison.renamed.items()]
        yield format_field("Renamed", [], format_names(pairs, _MAX_LISTED_NAMES))
    for gap in comparison.gaps:
        if not (divergence and gap == divergence.summary):
            yield format_field("Gap", [], gap)
    for note in comparison.notes:
        yield f"\n{wrap_text(note, style=DIM)}"


def _format_source_line(file: str | None, line: int | None, source: str | None) -> list[str]:
    return (
        [escape_text(format_location(file, line)), apply_style(f"  {source}" if source else "", BOLD)]
        if file
        else []
    )


def _format_divergent_lines(label: str, lines: list[DivergentLine]) -> Iterator[str]:
    for line in lines[:_MAX_LISTED_NAMES]:
        sources = [
            *_format_source_line(line.file, line.line, line.source),
            *_format_source_line(line.library_file, line.library_line, line.library_source),
        ]
        yield format_field("Diverges", sources, f"Only the {label} recording runs {describe_ops(line)}")
    if len(lines) > _MAX_LISTED_NAMES:
        yield format_field(
            "Diverges",
            [],
            f"at {format_count(len(lines) - _MAX_LISTED_NAMES, 'more line')} of the {label} recording",
        )


def _format_difference(first: Difference, is_downstream: bool) -> Iterator[str]:
    """Yield the fields for `first`. An unchanged line that `is_downstream` of a divergence is not a cause."""
    if (first.other_tensor, first.other_run) != (first.tensor, first.run):
        yield format_field("Versus", [escape_text(f"{first.other_tensor} in run {first.other_run}")])
    lines = (first.file, first.line, first.source), (first.other_file, first.other_line, first.other_source)
    if not (is_downstream and first.source == first.other_source):
        for label, line in zip(("Line", "Versus"), dict.fromkeys(lines), strict=False):
            if source_lines := _format_source_line(*line):
                yield format_field(label, source_lines)
    if first.error is not None:
        ratio = first.relative_error
        relative = (
            f", which is {format_number(ratio, 2)} of its largest element" if ratio and ratio < 1e300 else ""
        )
        basis = " (by health, without the values)" if first.compared == "health" else ""
        yield format_field("Error", [f"{_format_error(first.error)}{relative}{basis}"])


def _format_error(error: float) -> str:
    return "unbounded" if error == float("inf") else format_number(error, 3)


def _format_growth(growth: Growth) -> str:
    """Describe the error of `growth` just before its onset, at its onset, at its peak and at its end."""
    first_error = next((index for index, error in enumerate(growth.errors) if error), None)
    if first_error is None:
        return f"{growth.tensor}: no error up to run {growth.runs[-1]}"
    peak = growth.errors.index(max(growth.errors))
    key_indexes = sorted({max(first_error - 1, 0), first_error, peak, len(growth.runs) - 1})
    return f"{growth.tensor}: " + ", ".join(
        f"{_format_error(growth.errors[index])} in run {growth.runs[index]}" for index in key_indexes
    )
