"""The reader protocol and helpers that both dump formats share."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from tfdbg_broker.proto.events import Event


class ImportProgress:
    """Reports the bytes that a reader has read, and counts the files and records that it skipped."""

    def __init__(self, advance: Callable[[int], object]) -> None:
        self.advance = advance  # called with a byte count
        self.skipped_count = 0
        self.first_error = ""

    def record_skip(self, path: Path, error: object) -> None:
        """Count one unreadable part of the file at `path`, and keep `error` if it is the first."""
        self.skipped_count += 1
        self.first_error = self.first_error or f"{make_printable(path.name)}: {error}"


class Dump(Protocol):
    """The set of files that becomes one recording."""

    directory: Path
    size: int

    def read_events(self, progress: ImportProgress) -> Iterator[Event]:
        """Yield the recording's events, and report reads and skips to `progress`.

        The first event is `RecordingOpened`. The caller adds `RecordingClosed`.
        """


def make_printable(name: str) -> str:
    """Replace the bytes of the file name `name` that are not valid UTF-8."""
    return name.encode(errors="replace").decode()


def sanitize_timestamp(seconds: float) -> float:
    """Return `seconds`, or 0 if it is not a plausible Unix time."""
    return seconds if math.isfinite(seconds) and 0 <= seconds < 2**35 else 0.0


def get_file_size(path: Path) -> int:
    """Return the size of `path` in bytes, or 0 if it is not a regular file."""
    return path.stat().st_size if path.is_file() else 0
