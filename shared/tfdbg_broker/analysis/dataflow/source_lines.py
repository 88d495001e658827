"""Looks up the source line that created a node."""

from typing import NamedTuple

from tfdbg_broker.graph import Graph
from tfdbg_broker.proto.events import Frame, Node
from tfdbg_broker.store import Recording


class SourceLine(NamedTuple):
    """A line of source code. All fields are None when the client sent no stack."""

    file: str | None = None
    line: int | None = None
    source: str | None = None
    function: str | None = None


def get_frame_source(recording: Recording, frame: Frame) -> str | None:
    """Return the text of the line of `frame`, or None if `recording` lacks its file."""
    lines = recording.sources.get(frame.file, ())
    return lines[frame.line - 1].strip() if 0 < frame.line <= len(lines) else None


def select_run_stacks(recording: Recording, run: int) -> Graph:
    """Return the graph of `recording` with the call stacks of `run`, which can differ between runs."""
    return recording.graph.select_run(recording.run(run).kind.graphs)


def get_source_line(recording: Recording, run: int, node: str | Node) -> SourceLine:
    """Return the innermost line of the user's code that created `node` in `run` of `recording`."""
    frame = select_run_stacks(recording, run).line(node)
    if frame is None:
        return SourceLine()
    return SourceLine(frame.file, frame.line, get_frame_source(recording, frame), frame.function)
