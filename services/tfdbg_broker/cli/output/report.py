"""The layout that `explain` and `diff` share: wrapped sentences, labelled fields and small charts."""

import math
import shutil
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from tfdbg_broker.cli.output.terminal import DIM, apply_style, escape_text

_LABEL_WIDTH = 12
_MAX_LINE_WIDTH = 110
_BARS = "▁▂▃▄▅▆▇█"
_CHART_WIDTH = 40
_MAX_LINEAR_DECADES = 2  # values that span more than this are drawn on a log scale


def wrap_text(text: str, indent: str = "", style: str = "") -> str:
    """Wrap `text` to the terminal with `indent` and `style`. Piped output stays one line, for grep."""
    width = min(shutil.get_terminal_size().columns, _MAX_LINE_WIDTH) if sys.stdout.isatty() else sys.maxsize
    width = max(width - len(indent), 20)
    lines = textwrap.wrap(escape_text(text), width, break_long_words=False, break_on_hyphens=False)
    return "\n".join(indent + apply_style(line, style) for line in lines)


def format_field(label: str, lines: Sequence[str], sentence: str = "") -> str:
    """Format a field with `label`: the wrapped `sentence`, if any, and then the already escaped `lines`."""
    indent = " " * _LABEL_WIDTH
    body = [wrap_text(sentence, indent)] if sentence else []
    body += [indent + line for line in lines if line]
    return apply_style(f"  {label}".ljust(_LABEL_WIDTH), DIM) + "\n".join(body)[_LABEL_WIDTH:]


def format_location(file: str | None, line: int | None) -> str:
    """Format `file` and `line` as `train.py:42`, relative to the working directory if it is inside it."""
    path = Path(file or "")
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else file}:{line}"


def draw_sparkline(values: Sequence[float]) -> str:
    """Draw `values` as bars. Return an empty string for fewer than three, or without a UTF encoding."""
    if len(values) < 3 or "utf" not in (sys.stdout.encoding or "").lower():
        return ""
    last = len(values) - 1
    samples = [
        values[round(step * last / min(last, _CHART_WIDTH))] for step in range(min(last, _CHART_WIDTH) + 1)
    ]
    magnitudes = [abs(value) for value in samples if value and math.isfinite(value)] or [1.0]
    logarithmic = math.log10(max(magnitudes)) - math.log10(min(magnitudes)) > _MAX_LINEAR_DECADES
    if logarithmic:
        floor = math.log10(min(magnitudes)) - 1
        samples = [value and math.copysign(math.log10(abs(value)) - floor, value) for value in samples]
    finite = [value for value in samples if math.isfinite(value)] or [0.0]
    low, span = min(finite), (max(finite) - min(finite)) or 1.0
    levels = [round((value - low) / span * 7) if math.isfinite(value) else 7 for value in samples]
    return "".join(_BARS[level] for level in levels) + apply_style(" log scale" if logarithmic else "", DIM)
