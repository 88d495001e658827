"""Describes a program's exception with its op, its line and the op's inputs."""

from tfdbg_broker.analysis.dataflow.run_dataflow import RunDataflow
from tfdbg_broker.analysis.dataflow.source_lines import select_run_stacks
from tfdbg_broker.analysis.explain.results import ExceptionReport
from tfdbg_broker.analysis.explain.source_locations import find_library_location, find_user_location
from tfdbg_broker.analysis.explain.steps import StepCounter
from tfdbg_broker.analysis.phrases import format_exception, strip_ansi_styles
from tfdbg_broker.proto.events import OpInput, ProgramException
from tfdbg_broker.store import Recording


def report_last_exception(recording: Recording, steps: StepCounter) -> ExceptionReport | None:
    """Describe the last exception of `recording`, if it has one. `steps` numbers its run."""
    if not recording.exceptions:
        return None
    exception = recording.exceptions[-1]
    run = exception.run if exception.run is not None and 0 <= exception.run < recording.run_count else None
    graph = recording.graph if run is None else select_run_stacks(recording, run)
    stack = exception.frames or (graph.get_line_stack(exception.node) if exception.node else ())
    location = find_user_location(recording, stack)
    return ExceptionReport(
        recording=recording.id,
        rank=recording.rank,
        type=exception.type,
        message=strip_ansi_styles(exception.message),
        traceback=strip_ansi_styles(exception.traceback),
        summary=format_exception(exception),
        fatal=recording.exception is not None,
        run=run,
        step=None if run is None else steps.count_steps_before(run),
        node=exception.node,
        op=exception.op,
        file=location.file if location else None,
        line=location.line if location else None,
        function=location.function if location else None,
        source=location.source if location else None,
        library_frame=find_library_location(recording, stack),
        inputs=list(exception.inputs) or _read_inputs(recording, exception, run),
    )


def _read_inputs(recording: Recording, exception: ProgramException, run: int | None) -> list[OpInput]:
    """Read the failed op's last inputs in `run` of `recording`, for an `exception` that came without them."""
    if exception.node is None or run is None:
        return []
    dataflow = RunDataflow(recording, run)
    instances = [
        dataflow.resolve_read(tensor, dataflow.end_row)
        for tensor in dataflow.get_node(f"{exception.node}:0").inputs
    ]
    entries = recording.entries([instance.row for instance in instances if instance.row is not None])
    return [OpInput(entry.watch.tensor, entry.dtype, entry.shape, entry.health) for entry in entries]
