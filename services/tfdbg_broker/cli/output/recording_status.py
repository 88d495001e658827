"""How `ls` and `show` report the exceptions of a recording."""

from tfdbg_broker.analysis.phrases import format_exception
from tfdbg_broker.cli.output.terminal import RED, YELLOW, apply_style
from tfdbg_broker.common.formatting import format_count
from tfdbg_broker.store import ProgramException, Recording


def describe_exception(exception: ProgramException | None) -> dict[str, object] | None:
    """Return `exception` as the object that `--json` prints."""
    if exception is None:
        return None
    return {name: getattr(exception, name) for name in ("type", "message", "traceback", "run", "node", "op")}


def format_exception_lines(recording: Recording) -> list[str]:
    """Return a styled line for the exception that ended `recording`, and one for those that were caught."""
    final = recording.exception
    caught = recording.exceptions[:-1] if final else recording.exceptions
    lines = []
    if caught:
        text = f"The program continued after {format_count(len(caught), 'exception')}, the last"
        lines.append(
            apply_style(f"{text}{_format_origin(caught[-1])}: {format_exception(caught[-1])}", YELLOW)
        )
    if final:
        lines.append(
            apply_style(f"The program failed{_format_origin(final)}: {format_exception(final)}", RED)
        )
    elif recording.status == "failed":
        lines.append(apply_style("The program failed, and its exception was not recorded.", RED))
    return lines


def _format_origin(exception: ProgramException) -> str:
    frame = next((frame for frame in reversed(exception.frames) if frame.user), None)
    run = "" if exception.run is None else f" in run {exception.run}"
    return run + (f" at {frame.file}:{frame.line}" if frame else "")
