"""Converts a program's exceptions to `ProgramException` events of bounded size."""

import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from tfdbg_broker.common import limits
from tfdbg_broker.probe.core.graph.aborted_steps import AbortedStepDetector
from tfdbg_broker.probe.core.graph.builder import Subgraph
from tfdbg_broker.probe.core.graph.call_stacks import CallStack, intern_frame, intern_stack, is_probe_file
from tfdbg_broker.proto.events import Frame, OpInput, ProgramException

MAX_MESSAGE_CHARS = 8 * limits.KIB
MAX_TRACEBACK_CHARS = 64 * limits.KIB
MAX_FRAME_COUNT = 200
MAX_INPUT_COUNT = 64
_MAX_TRACKED_COUNT = 16

# Built-in exceptions take no weak reference, and a strong one would keep every tensor of the traceback's
# frames alive, which defeats a program's recovery from an out-of-memory error.
type _Fingerprint = tuple[int, type[BaseException], int]


class _FailedOpRecord(NamedTuple):
    fingerprint: _Fingerprint
    node: str | None
    op: str
    inputs: tuple[OpInput, ...]
    call_stack: CallStack | None


class _CaughtErrorCandidate(NamedTuple):
    failed_op: _FailedOpRecord
    message: str
    next_index: int  # in the run's path


class ExceptionTracker:
    """The exceptions of the latest run: which op raised each, and which have been converted already."""

    def __init__(self) -> None:
        # A weak reference to the predicate that selects the errors for `take_caught`.
        self.caught_error_filter: Callable[[], Callable[[BaseException], bool] | None] = lambda: None
        self._candidates: deque[_CaughtErrorCandidate] = deque(maxlen=_MAX_TRACKED_COUNT)
        self._failed_ops: deque[_FailedOpRecord] = deque(maxlen=_MAX_TRACKED_COUNT)
        self._converted: deque[tuple[_Fingerprint, int | None]] = deque(maxlen=_MAX_TRACKED_COUNT)

    def add_failed_op(
        self,
        error: BaseException,
        node: str | None,
        op: str,
        inputs: Sequence[OpInput],
        call_stack: CallStack | None,
        next_index: int,
    ) -> None:
        """Note that `op`, called on `inputs` at `call_stack`, raised `error` before op `next_index`.

        `node` is the name of the op's node, or None if it has none.
        """
        fingerprint = _compute_fingerprint(error)
        failed_op = _FailedOpRecord(fingerprint, node, op, tuple(inputs[:MAX_INPUT_COUNT]), call_stack)
        self._failed_ops.appendleft(failed_op)
        if node is not None and (is_stored := self.caught_error_filter()) and is_stored(error):
            self._candidates.append(_CaughtErrorCandidate(failed_op, _get_message(error), next_index))

    def take_caught(self, run: int, path: Sequence[Subgraph]) -> list[ProgramException]:
        """Return an event for each caught error that aborted a step of `run`, whose ops are `path`."""
        if not self._candidates:
            return []
        detector, candidates = AbortedStepDetector(path), list(self._candidates)
        self._candidates.clear()
        return [
            _build_caught_exception(failed_op, message, run)
            for failed_op, message, next_index in candidates
            if detector.is_aborted(next_index, failed_op.call_stack)
        ]

    def convert_once(self, error: BaseException, run: int | None) -> ProgramException | None:
        """Return the event for `error` in `run`, or None if `error` has been converted before.

        An `error` that is chained from an earlier one has that one's op and, if `run` is None, its run.
        """
        chain = [_compute_fingerprint(cause) for cause in _iterate_chain(error)]
        converted_runs = dict(self._converted)
        if chain[0] in converted_runs:
            return None
        if run is None:
            run = next((converted_runs[key] for key in chain if key in converted_runs), None)
        self._converted.append((chain[0], run))
        failed_op = next((op for key in chain for op in self._failed_ops if op.fingerprint == key), None)
        stack = _extract_stack(error)
        call_stack = (failed_op and failed_op.call_stack) or intern_stack(
            intern_frame(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in stack
        )
        return ProgramException(
            type=_truncate_text(type(error).__name__, limits.NAME_CHARS),
            message=_truncate_text(_get_message(error), MAX_MESSAGE_CHARS),
            traceback=_truncate_text(_format_traceback(error, stack), MAX_TRACEBACK_CHARS),
            run=run,
            frames=_truncate_frames(call_stack.frames),
            node=failed_op.node if failed_op else None,
            op=failed_op.op if failed_op else None,
            inputs=failed_op.inputs if failed_op else (),
        )

    def clear(self) -> None:
        """Discard all exceptions, since a new one may reuse the address of one that was freed."""
        self._failed_ops.clear()
        self._converted.clear()
        self._candidates.clear()


def is_failure(error: BaseException | None) -> bool:
    """Return whether `error` is a failure, rather than an interrupt, an exit or the end of an iteration."""
    return isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration)


def get_uncaught_exception() -> BaseException | None:
    """Return the exception that is terminating the interpreter, if any. Call it from an exit handler."""
    error: BaseException | None = getattr(sys, "last_exc", None)
    # Interactive shells and test runners also set `last_exc`, for exceptions that they survive.
    if error is None or hasattr(sys, "ps1") or error.__traceback__ is None:
        return None
    return error if error.__traceback__.tb_frame.f_back is None else None


def _build_caught_exception(failed_op: _FailedOpRecord, message: str, run: int) -> ProgramException:
    """Return the event for the error with `message` that `failed_op` raised in `run`, from the op's stack."""
    type_name = _truncate_text(failed_op.fingerprint[1].__name__, limits.NAME_CHARS)
    frames = _truncate_frames(failed_op.call_stack.frames if failed_op.call_stack else ())
    lines = traceback.format_list([(frame.file, frame.line, frame.function, None) for frame in frames])
    text = "".join(["Traceback (most recent call last):\n", *lines, f"{type_name}: {message}\n"])
    return ProgramException(
        type=type_name,
        message=_truncate_text(message, MAX_MESSAGE_CHARS),
        traceback=_truncate_text(text, MAX_TRACEBACK_CHARS),
        run=run,
        frames=frames,
        node=failed_op.node,
        op=failed_op.op,
        inputs=failed_op.inputs,
    )


def _compute_fingerprint(error: BaseException) -> _Fingerprint:
    return id(error), type(error), hash(_get_message(error))


def _get_message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"


def _iterate_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and those that it is chained from, also through `raise ... from None`."""
    seen_ids: set[int] = set()
    while error is not None and id(error) not in seen_ids:
        seen_ids.add(id(error))
        yield error
        error = error.__context__ if error.__cause__ is None else error.__cause__


def _extract_stack(error: BaseException) -> list[tuple[FrameType, int]]:
    """Return the program's frames and line numbers where `error` was raised, outermost first.

    A traceback has only the frames that were unwound so far, so the callers of those are prepended.
    """
    unwound = [item for item in traceback.walk_tb(error.__traceback__) if _is_program_frame(item[0])]
    outermost_caller = unwound[0][0].f_back if unwound else sys._getframe()
    callers = list(traceback.walk_stack(outermost_caller)) if outermost_caller else []
    return [item for item in reversed(callers) if _is_program_frame(item[0])] + unwound


def _is_program_frame(frame: FrameType) -> bool:
    return not is_probe_file(frame.f_code.co_filename)


def _format_traceback(error: BaseException, stack: list[tuple[FrameType, int]]) -> str:
    summary = traceback.TracebackException.from_exception(error, compact=True)
    summary.stack = traceback.StackSummary.extract(iter(stack), limit=len(stack))
    return "".join(summary.format())


def _truncate_text(text: str, max_chars: int) -> str:
    """Return `text` without unpaired surrogates, and without its middle if it exceeds `max_chars`."""
    text = text.encode(errors="backslashreplace").decode()
    if len(text) <= max_chars:
        return text
    kept_count = max_chars // 2 - 32
    return f"{text[:kept_count]}\n[{len(text) - 2 * kept_count:,} characters omitted]\n{text[-kept_count:]}"


def _truncate_frames(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    if len(frames) <= MAX_FRAME_COUNT:
        return frames
    return frames[: MAX_FRAME_COUNT // 2] + frames[-MAX_FRAME_COUNT // 2 :]
