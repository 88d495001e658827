"""Text, tables and colour for a terminal."""

import os
import sys
import unicodedata
from collections.abc import Container, Sequence
from typing import NamedTuple

from tfdbg_broker.common import strict_json

BOLD, DIM, RED, GREEN, YELLOW = "1", "2", "31", "32", "33"


class Cell(NamedTuple):
    """A table cell and its ANSI style."""

    text: str
    style: str = ""


def escape_text(text: str) -> str:
    """Escape the control characters in `text`, so that recorded text cannot control the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def apply_style(text: str, style: str) -> str:
    """Escape `text`, and apply the ANSI `style` if stdout is a terminal and NO_COLOR is not set."""
    if style and text and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        return f"\x1b[{style}m{escape_text(text)}\x1b[0m"
    return escape_text(text)


def format_table(
    header: Sequence[str], rows: Sequence[Sequence[str | Cell]], right: Container[int] = ()
) -> str:
    """Align `header` and `rows` in columns. `right` holds the indexes of the right-aligned columns."""
    lines = [[Cell(title, DIM) for title in header]] if header else []
    lines += [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in rows]
    widths: dict[int, int] = {}
    for line in lines:
        for column, cell in enumerate(line):
            widths[column] = max(widths.get(column, 0), get_display_width(cell.text))

    def pad_cell(column: int, cell: Cell) -> str:
        padding = " " * (widths[column] - get_display_width(cell.text))
        return padding + apply_style(*cell) if column in right else apply_style(*cell) + padding

    return "\n".join("  ".join(pad_cell(*pair) for pair in enumerate(line)).rstrip() for line in lines)


def get_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies once escaped."""
    text = escape_text(text)
    if text.isascii():
        return len(text)
    wide_count = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return len(text) + wide_count - sum(unicodedata.combining(char) > 0 for char in text)


def format_size(size: float) -> str:
    """Format `size` bytes with a decimal unit, such as `321 kB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def print_json(value: object) -> None:
    """Print `value` as one line of strict JSON."""
    sys.stdout.flush()
    sys.stdout.buffer.write(strict_json.encode(value) + b"\n")
