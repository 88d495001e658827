"""The notices, missed runs and exceptions of a recording. Unlike entries, they survive a dropped batch."""

from collections.abc import Collection
from itertools import islice

from msgspec.structs import replace

from tfdbg_broker.proto.events import Event, Frame, Notice, ProgramException

MAX_EXCEPTION_COUNT = 1_000  # stored per recording, besides the one that ends it
_MAX_LISTED_COUNT = 5


class DiagnosticLog:
    """Holds each diagnostic until a batch with it is accepted, and repeats it for a new recording."""

    def __init__(self) -> None:
        self.final_exception: ProgramException | None = None  # the latest, unless a run began after it
        self._notices: dict[str, Notice] = {}
        self._closing_notices: dict[str, str] = {}
        self._unsent_notices: list[Notice] = []
        self._unsent_exceptions: list[ProgramException] = []
        self._exception_count = 0
        self._withheld_exception: ProgramException | None = None  # the latest beyond MAX_EXCEPTION_COUNT
        self._missed_ranges: list[range] = []  # the latest few, in the program's run numbers
        self._missed_count = 0
        self._unsent_missed_count = 0

    @property
    def has_unsent(self) -> bool:
        """Whether `get_unsent` would return any event."""
        return bool(self._unsent_notices or self._unsent_exceptions or self._unsent_missed_count)

    def add_notice(self, code: str, text: str, update: bool = False) -> bool:
        """Add a notice, unless there is one with `code`, and return whether it was added.

        With `update`, an existing notice takes the new `text` and keeps its count.
        """
        existing = self._notices.get(code)
        if existing is None or (update and existing.text != text):
            self._notices[code] = Notice(code, text)
            self._unsent_notices.append(Notice(code, text, count=0 if existing else 1))
        return existing is None

    def set_closing_notice(self, code: str, text: str | None) -> None:
        """Set the `text` of the notice `code` that `end_recording` adds, or cancel it with None."""
        if text is None:
            self._closing_notices.pop(code, None)
        else:
            self._closing_notices[code] = text

    def add_exception(self, exception: ProgramException) -> None:
        """Add `exception`, which is the final one until `begin_run` is called."""
        self.final_exception = exception
        if not self.add_caught_exception(exception):
            self._withheld_exception = exception

    def add_caught_exception(self, exception: ProgramException) -> bool:
        """Add `exception`, which does not end the recording. Return False if the limit excludes it."""
        self._exception_count += 1
        if self._exception_count <= MAX_EXCEPTION_COUNT:
            self._unsent_exceptions.append(exception)
            return True
        text = f"Only the first {MAX_EXCEPTION_COUNT:,} exceptions that the program caught are stored."
        self.add_notice("exception-limit", text)
        return False

    def add_missed_runs(self, runs: range) -> None:
        """Count `runs` as not recorded, or recorded only in part. A run is counted once."""
        if self._missed_ranges and runs.start <= (last := self._missed_ranges[-1]).stop:
            added_count = len(range(last.stop, runs.stop))
            self._missed_ranges[-1] = range(last.start, last.stop + added_count)
        else:
            added_count = len(runs)
            if runs:
                self._missed_ranges = [*self._missed_ranges, runs][-_MAX_LISTED_COUNT:]
        self._missed_count += added_count
        self._unsent_missed_count += added_count

    def begin_run(self) -> None:
        """Note that the program has continued after its exceptions."""
        self.final_exception = self._withheld_exception = None

    def end_recording(self) -> None:
        """Queue the final exception, even beyond MAX_EXCEPTION_COUNT, or else the closing notices."""
        if not self.final_exception:
            for code, text in self._closing_notices.items():
                self.add_notice(code, text)
        if self._withheld_exception:
            self._unsent_exceptions.append(self._withheld_exception)
            self._withheld_exception = None

    def restart_recording(self, run_count: int) -> None:
        """Queue everything again for a new recording, which lacks the program's first `run_count` runs."""
        self._unsent_notices = list(self._notices.values())
        self._missed_ranges, self._missed_count, self._unsent_missed_count = [], 0, 0
        self.add_missed_runs(range(run_count))
        if self.final_exception and not (self._unsent_exceptions or self._withheld_exception):
            self._unsent_exceptions.append(self.final_exception)

    def get_unsent(self, run: int | None) -> list[Event]:
        """Return the unsent events. `run` is the latest that the recording has; no event names another."""
        events: list[Event] = [*self._unsent_notices]
        if self._unsent_missed_count:
            events.append(Notice("runs-missed", self._describe_missed_runs(), self._unsent_missed_count))
        events += [
            exception if exception.run == run else replace(exception, run=None, node=None)
            for exception in self._unsent_exceptions
        ]
        return events

    def get_unsent_frames(self) -> list[Frame]:
        """Return the frames of the unsent exceptions."""
        return [frame for exception in self._unsent_exceptions for frame in exception.frames]

    def mark_sent(self) -> None:
        """Note that the connection accepted the result of `get_unsent`."""
        self._unsent_notices, self._unsent_exceptions, self._unsent_missed_count = [], [], 0

    def _describe_missed_runs(self) -> str:
        parts = [
            f"{runs[0]} to {runs[-1]}" if len(runs) > 1 else str(runs[0]) for runs in self._missed_ranges
        ]
        if sum(map(len, self._missed_ranges)) < self._missed_count:
            parts.insert(0, "...")
        subject = "1 run was" if self._missed_count == 1 else f"{self._missed_count:,} runs were"
        return (
            f"{subject} not recorded, or only in part, while no broker was connected or the broker could not "
            f"store entries: {', '.join(parts)}, counted from the program's first run."
        )


def format_list(names: Collection[str]) -> str:
    """Return the first few of `names`, joined by commas, and whether there are more."""
    return ", ".join(islice(names, _MAX_LISTED_COUNT)) + (
        " and more" if len(names) > _MAX_LISTED_COUNT else ""
    )
