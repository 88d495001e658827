"""Selects the frames of a stack that a result cites: the user's, and a library's."""

from collections.abc import Sequence

from tfdbg_broker.analysis.dataflow.source_lines import get_frame_source
from tfdbg_broker.analysis.explain.results import SourceLocation
from tfdbg_broker.analysis.op_semantics import OpSemantics
from tfdbg_broker.graph.frame_filter import get_library_frame, is_framework_file
from tfdbg_broker.proto.events import Frame
from tfdbg_broker.store import Recording


def locate_frame(recording: Recording, frame: Frame) -> SourceLocation:
    """Add the text of its line to `frame`, if `recording` has the file."""
    return SourceLocation(frame.file, frame.line, frame.function, get_frame_source(recording, frame))


def find_user_location(recording: Recording, stack: Sequence[Frame]) -> SourceLocation | None:
    """Find the innermost frame of `stack` in the user's code, or else in an installed package.

    `recording` provides the source text of the location.
    """
    frame = next((frame for frame in reversed(stack) if frame.user), None)
    return locate_frame(recording, frame) if frame else find_library_location(recording, stack)


def find_library_location(recording: Recording, stack: Sequence[Frame]) -> SourceLocation | None:
    """Find the innermost frame of `stack` outside the framework, unless that frame is the user's own.

    `recording` provides the source text of the location.
    """
    frame = get_library_frame(stack)
    return locate_frame(recording, frame) if frame else None


def is_inside_optimizer(semantics: OpSemantics, stack: Sequence[Frame]) -> bool:
    """Return whether an optimizer of the framework of `semantics` created the op with this `stack`."""
    return any(map(semantics.optimizer_files.search, _list_framework_files(stack)))


def is_inside_framework_function(semantics: OpSemantics, stack: Sequence[Frame]) -> bool:
    """Return whether the op with this `stack` is part of a framework's layer, loss or metric.

    `semantics` has the pattern of the files that define those.
    """
    return any(map(semantics.composite_files.search, _list_framework_files(stack)))


def _is_model_code(frame: Frame) -> bool:
    return frame.user or not is_framework_file(frame.file)


def _list_framework_files(stack: Sequence[Frame]) -> list[str]:
    """List the files of the frames in `stack` that the innermost model code called."""
    start = max((index + 1 for index, frame in enumerate(stack) if _is_model_code(frame)), default=0)
    return [frame.file.replace("\\", "/") for frame in stack[start:]]
