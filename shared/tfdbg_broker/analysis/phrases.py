"""Formats numbers, lists and exceptions for the sentences of a result."""

import re
from collections.abc import Sequence

from tfdbg_broker.proto.events import ProgramException

_LISTED_COUNT = 3
_MAX_MESSAGE_LENGTH = 240
_STACK_PREFIXES = ('File "', "Detected at node", "<stack traces unavailable>")
_ANSI_STYLE = re.compile(r"\x1b\[[0-9;]*m")
# Keras puts one such line before the cause, for each layer call that the exception passed through.
_KERAS_CALL_PREFIX = "Exception encountered when calling "


def format_number(value: float, digits: int = 4) -> str:
    """Format `value` with `digits` significant digits, or as `NaN`, `+inf` or `-inf`."""
    return {"nan": "NaN", "inf": "+inf"}.get(text := f"{value + 0.0:.{digits}g}", text)


def format_names(names: Sequence[str], limit: int = _LISTED_COUNT) -> str:
    """Format the first `limit` of `names` and count the rest, such as `a, b, c and 2 more`."""
    items = [*names[:limit], f"{len(names) - limit:,} more"] if len(names) > limit else list(names)
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_runs(runs: Sequence[int]) -> str:
    """Format the ascending numbers in `runs` as ranges, such as `runs 0 to 4 and 9`."""
    ranges: list[list[int]] = []
    for run in runs:
        if ranges and run <= ranges[-1][1] + 1:
            ranges[-1][1] = run
        else:
            ranges.append([run, run])
    items = [str(first) if first == last else f"{first} to {last}" for first, last in ranges[:_LISTED_COUNT]]
    if remaining_count := sum(last - first + 1 for first, last in ranges[_LISTED_COUNT:]):
        items.append(f"{remaining_count:,} more")
    return f"{'run' if runs[0] == runs[-1] else 'runs'} {format_names(items, len(items))}"


def strip_ansi_styles(text: str) -> str:
    """Remove the terminal style escapes from `text`. Keras puts them in its error messages."""
    return _ANSI_STYLE.sub("", text)


def strip_graph_stack(message: str) -> str:
    """Remove from `message` the stack that TensorFlow puts before the cause of an error inside a graph."""
    lines = [line for line in message.splitlines() if line.strip()]
    if not (lines and lines[0].startswith("Graph execution error")):
        return message
    frames = [index for index, line in enumerate(lines) if line.lstrip().startswith(_STACK_PREFIXES)]
    return "\n".join(lines[frames[-1] + 1 if frames else 1 :])


def format_exception(exception: ProgramException) -> str:
    """Format the type of `exception` and the line of its message that has the cause, to end a sentence."""
    full_message = strip_graph_stack(strip_ansi_styles(exception.message))
    lines = list(filter(None, map(str.strip, full_message.splitlines()))) or [""]
    message = next((line for line in lines if not line.startswith(_KERAS_CALL_PREFIX)), lines[0])
    if len(message) > _MAX_MESSAGE_LENGTH:
        message = f"{message[:_MAX_MESSAGE_LENGTH]}..."
    text = f"{exception.type}: {message}".rstrip(": ")
    return text if text.endswith((".", "!", "?")) else f"{text}."
