"""`tfdbg-broker explain`: the origin of non-finite values."""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from tfdbg_broker.analysis.explain import explain
from tfdbg_broker.analysis.explain.results import (
    ExceptionReport,
    Explanation,
    Finding,
    PathStep,
    SourceLocation,
)
from tfdbg_broker.analysis.jobs import explain_job, name_recordings
from tfdbg_broker.analysis.phrases import format_names
from tfdbg_broker.cli.output.report import draw_sparkline, format_field, format_location, wrap_text
from tfdbg_broker.cli.output.terminal import (
    BOLD,
    DIM,
    GREEN,
    RED,
    YELLOW,
    Cell,
    apply_style,
    format_table,
    print_json,
)
from tfdbg_broker.common.formatting import format_count
from tfdbg_broker.health.formatting import format_counts, format_nonfinite_counts, format_statistic
from tfdbg_broker.proto.events import Health
from tfdbg_broker.store import open_store

_PATH_EDGE_STEPS = 4  # steps shown at each end of a long path
_MAX_LISTED = 8  # findings per category
_EXIT_CODES = {"clean": 0, "harm": 1, "inconclusive": 3}
_VERDICT_STYLES = {"clean": GREEN, "harm": RED, "inconclusive": YELLOW}


def configure_parser(parser: ArgumentParser) -> None:
    """Add the arguments of `explain` to `parser`."""
    parser.add_argument(
        "store", metavar="STORE", nargs="?", default="tfdbg-store", help="a directory or a URL"
    )
    parser.add_argument(
        "--recording", help="an id, a position or a label from `ls` (default: the whole last job)"
    )
    parser.add_argument("--all", action="store_true", help="print every finding with its full path")
    parser.add_argument("--json", action="store_true", help="print strict JSON")


def run_command(arguments: Namespace) -> int:
    """Explain the recording or job that `arguments` selects, and return the exit code of the verdict."""
    store = open_store(arguments.store)
    explanation = explain(store.recording(arguments.recording)) if arguments.recording else explain_job(store)
    if arguments.json:
        print_json(explanation)
    else:
        print("\n".join(_format_explanation(explanation, arguments.all)))
    return _EXIT_CODES[explanation.verdict]


def _format_explanation(explanation: Explanation, show_all: bool) -> Iterator[str]:
    remaining = list(explanation.findings)
    top_harmful = remaining[0].harmful if remaining else False
    worker_names = name_recordings(explanation.recordings) if len(explanation.recordings) > 1 else {}
    yield wrap_text(explanation.summary, style=_VERDICT_STYLES[explanation.verdict])
    if top_harmful is not False and not show_all:
        yield from _format_finding(remaining.pop(0), worker_names, full_path=False)
    for exception in explanation.exceptions if show_all else explanation.exceptions[:_MAX_LISTED]:
        yield from _format_exception(exception, worker_names, with_traceback=show_all)
    titles = {True: "Also harmful", None: "Outcome not observed", False: "Harmless"}
    for harmful, title in titles.items():
        findings = [finding for finding in remaining if finding.harmful is harmful]
        if findings:
            yield f"\n{apply_style('Harmful' if harmful and show_all else title, BOLD)}"
        for finding in findings if show_all else findings[:_MAX_LISTED]:
            yield from (
                _format_finding(finding, worker_names, full_path=True)
                if show_all
                else _format_brief_finding(finding, worker_names)
            )
        if len(findings) > _MAX_LISTED and not show_all:
            yield f"  and {len(findings) - _MAX_LISTED} more, which --all lists"
    if explanation.gaps:
        yield f"\n{apply_style('Gaps in what was observed', BOLD)}"
        yield from (wrap_text(gap, "  ", YELLOW) for gap in explanation.gaps)
    yield f"\n{apply_style('Covered', BOLD)}"
    rows = [
        [f"  {recording.id}", recording.label, format_count(recording.run_count, "run"), recording.status]
        for recording in explanation.recordings
    ]
    yield format_table([], rows)
    for note in explanation.notes:
        yield f"\n{wrap_text(note, style=DIM)}"


def _format_exception(
    exception: ExceptionReport, worker_names: dict[str, str], with_traceback: bool
) -> Iterator[str]:
    yield f"\n{wrap_text(exception.summary, style=BOLD)}"
    if not exception.fatal:
        yield wrap_text("The program continued after it.")
    yield ""
    if worker_names:
        yield format_field("Worker", [apply_style(worker_names[exception.recording], "")])
    yield from _format_source_fields(exception)
    if exception.op:
        node = "" if exception.node in (None, exception.op) else f", as {exception.node}"
        yield format_field("Op", [apply_style(exception.op + node, "")])
    if exception.run is not None:
        yield format_field("Run", [f"{exception.run}{_format_step(exception.run, exception.step)}"])
    if exception.inputs:
        rows = [
            [
                op_input.tensor or "(unnamed)",
                f"{op_input.dtype}{list(op_input.shape)}",
                _format_health(op_input.health),
            ]
            for op_input in exception.inputs
        ]
        yield format_field("Inputs", format_table([], rows).split("\n"))
    if with_traceback:
        yield format_field("Traceback", [apply_style(line, DIM) for line in exception.traceback.splitlines()])


def _format_source_fields(origin: Finding | ExceptionReport) -> Iterator[str]:
    user_location = SourceLocation(origin.file or "", origin.line or 0, origin.function or "", origin.source)
    for label, location in (("Line", user_location), ("Library", origin.library_frame)):
        if location and location.file and (label == "Line" or location != user_location):
            function = f", in {location.function}" if location.function else ""
            source = [apply_style(f"  {location.source}", BOLD)] if location.source else []
            yield format_field(
                label, [apply_style(format_location(location.file, location.line) + function, ""), *source]
            )


def _format_step(run: int, step: int | None) -> str:
    return "" if step in (None, run) else f" (step {step})"


def _format_workers(finding: Finding, worker_names: dict[str, str]) -> str:
    return format_names(
        [worker_names[recording] for recording in (finding.recording, *finding.other_recordings)]
    )


def _format_brief_finding(finding: Finding, worker_names: dict[str, str]) -> Iterator[str]:
    runs = f"run {finding.run}" + (f" and {finding.bad_runs - 1:,} more" if finding.bad_runs > 1 else "")
    location = f", {format_location(finding.file, finding.line)}" if finding.file else ""
    location += f", on {_format_workers(finding, worker_names)}" if worker_names else ""
    yield wrap_text(f"{finding.tensor} in {runs}{location}", "  ")
    yield wrap_text(f"{finding.summary} {finding.outcome}", "    ", DIM)


def _format_finding(finding: Finding, worker_names: dict[str, str], full_path: bool) -> Iterator[str]:
    yield f"\n{wrap_text(finding.summary, style=BOLD)}"
    yield wrap_text(finding.outcome)
    if finding.horizon:
        yield wrap_text(finding.horizon, style=YELLOW)
    yield ""
    if worker_names:
        yield format_field("Worker", [apply_style(_format_workers(finding, worker_names), "")])
    yield from _format_source_fields(finding)
    other_runs = (
        f", and non-finite in {format_count(finding.bad_runs - 1, 'other run')}"
        if finding.bad_runs > 1
        else ""
    )
    run = f"run {finding.run}{_format_step(finding.run, finding.step)}"
    yield format_field("Tensor", [apply_style(f"{finding.tensor} in {run}{other_runs}", "")])
    if finding.related:
        yield format_field(
            "Also at", [], format_names(finding.related, len(finding.related) if full_path else 3)
        )
    if finding.inputs:
        yield format_field(
            "Inputs",
            format_table([], [[step.tensor, _format_step_health(step)] for step in finding.inputs]).split(
                "\n"
            ),
        )
    if finding.elements:
        rows = [
            [str(list(element.index)), element.text] if element.index else [element.text]
            for element in finding.elements
        ]
        yield format_field("Elements", format_table([], rows).split("\n"))
    for trend in finding.lead_up:
        yield format_field("Lead-up", [draw_sparkline(trend.values)], trend.text)
    if turned := finding.turned:
        location = f" at {format_location(turned.file, turned.line)}" if turned.file else ""
        is_other_line = turned.source and (turned.file, turned.line) != (finding.file, finding.line)
        source = [apply_style(f"  {turned.source}", BOLD)] if is_other_line else []
        yield format_field("NaN from", [apply_style(f"{turned.step.tensor}{location}", ""), *source])
    if len(finding.path) > 1:
        yield format_field("Path", _format_path(finding, full_path))
    if finding.advice:
        yield format_field("Try", [], finding.advice)


def _format_step_health(step: PathStep) -> str:
    return "not watched" if step.row is None else _format_health(step.health)


def _format_health(health: Health | None) -> str:
    if health is None:
        return "no health"
    extent = f"; min {format_statistic(health.min)}, max {format_statistic(health.max)}"
    return format_counts(health) + ("" if math.isnan(health.min) else extent)


def _format_path(finding: Finding, full_path: bool) -> list[str]:
    rows: list[list[str | Cell]] = []
    for step in finding.path:
        state = format_nonfinite_counts(step.health) or ("not observed" if step.row is None else "finite")
        run = f"run {step.run}" if finding.path[-1].run != finding.run else ""
        rows.append(
            [
                step.tensor,
                Cell(step.op, DIM),
                Cell(state, RED if format_nonfinite_counts(step.health) else DIM),
                run,
            ]
        )
    if len(rows) > 2 * _PATH_EDGE_STEPS + 1 and not full_path:
        rows[_PATH_EDGE_STEPS:-_PATH_EDGE_STEPS] = [
            [Cell(f"... {len(rows) - 2 * _PATH_EDGE_STEPS} more", DIM)]
        ]
    return format_table([], rows).split("\n")
