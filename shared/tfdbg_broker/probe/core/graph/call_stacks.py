"""Captures Python call stacks, and interns them so that a repeated capture is cheap."""

import os
import re
import sys
from collections.abc import Iterable
from functools import cache
from types import CodeType, FrameType

from tfdbg_broker import probe
from tfdbg_broker.graph.frame_filter import is_framework_file, is_user_file
from tfdbg_broker.proto.events import Frame

_PROBE_DIRECTORY = os.path.dirname(probe.__file__) + os.sep
# TensorFlow dispatches an op through a fast or a slow path, and both must give the same stack.
_DISPATCH_FILE = re.compile(r"tensorflow.python.(ops.gen_\w+|eager.execute)\.py$")
_MAX_CACHED_STACKS = 100_000


class CallStack:
    """An interned stack. `frames` run from the outermost, and exclude those of `tfdbg_broker.probe`."""

    __slots__ = ("frames", "user_frame")

    def __init__(self, frames: tuple[Frame, ...]) -> None:
        self.frames = frames
        self.user_frame = next((frame for frame in reversed(frames) if frame.user), None)


_interned_stacks: dict[tuple[Frame, ...], CallStack] = {}
# Keyed by the ids of code objects, whose own hash is slow. Each value keeps its ids in use.
_stacks_by_position: dict[tuple[int, ...], tuple[CallStack, list[CodeType]]] = {}
# The code objects that have been on a captured stack, by file and then by id.
_executed_code: dict[str, dict[int, CodeType]] = {}


def capture_stack(depth: int = 1) -> CallStack:
    """Return the calling thread's stack, without its `depth` innermost frames."""
    innermost_frame = sys._getframe(depth)
    positions: list[int] = []
    frame: FrameType | None = innermost_frame
    while frame:
        positions += (id(frame.f_code), frame.f_lasti)
        frame = frame.f_back
    key = tuple(positions)
    cached = _stacks_by_position.get(key)
    if cached is None:
        if len(_stacks_by_position) > _MAX_CACHED_STACKS:
            clear_executed_code()
        cached = _stacks_by_position[key] = _read_stack(innermost_frame)
    return cached[0]


def intern_stack(frames: Iterable[Frame]) -> CallStack:
    """Return the one `CallStack` of `frames`, which run from the outermost."""
    key = tuple(frame for frame in frames if not _is_excluded_file(frame.file))
    return _interned_stacks.get(key) or _interned_stacks.setdefault(key, CallStack(key))


def get_executed_code(file: str) -> list[CodeType]:
    """Return the code objects of `file` that `capture_stack` has seen since `clear_executed_code`."""
    return list(_executed_code.get(file, {}).values())


def clear_executed_code() -> None:
    """Discard the record of which code objects have run."""
    _stacks_by_position.clear()
    _executed_code.clear()


def is_probe_file(file: str) -> bool:
    """Return whether the path `file` is a module of a probe."""
    return file.startswith(_PROBE_DIRECTORY)


@cache
def _is_excluded_file(file: str) -> bool:
    return is_probe_file(file) or bool(_DISPATCH_FILE.search(file))


@cache
def intern_frame(file: str, line: int | None, function: str) -> Frame:
    """Return the one `Frame` for `line` of `function` in `file`."""
    return Frame(file, line or 0, function, is_user_file(file))


def _read_stack(frame: FrameType | None) -> tuple[CallStack, list[CodeType]]:
    frames, codes = [], []
    while frame:
        code = frame.f_code
        codes.append(code)
        frames.append(intern_frame(code.co_filename, frame.f_lineno, code.co_name))
        if not is_framework_file(code.co_filename):
            _executed_code.setdefault(code.co_filename, {})[id(code)] = code
        frame = frame.f_back
    return intern_stack(reversed(frames)), codes
