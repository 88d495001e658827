"""The summary of a recording that `ls`, the page and the reprs list."""

from msgspec import Struct

from tfdbg_broker.errors import UserError
from tfdbg_broker.proto.events import ProgramException
from tfdbg_broker.store.reader.recording_cache import RecordingStatus
from tfdbg_broker.store.reader.snapshot import RecordingSnapshot


class RecordingSummary(Struct, frozen=True):
    """The facts about a recording that are available without reading its index."""

    id: str
    label: str
    client: str
    started: float
    ended: float | None
    status: RecordingStatus
    exception: ProgramException | None  # that ended the recording
    rank: int | None
    run_count: int
    watch_count: int
    entry_count: int
    value_bytes: int
    compacted: bool
    version: int


def summarize_recording(recording: RecordingSnapshot) -> RecordingSummary:
    """Return the summary of `recording`, with no `exception` if its exception log is unreadable."""
    try:
        exception = recording.exception
    except UserError:  # one damaged recording must not prevent the listing of a store
        exception = None
    return RecordingSummary(
        id=recording.id,
        label=recording.opened.label,
        client=recording.opened.client,
        started=recording.opened.started,
        ended=recording.ended,
        status=recording.status,
        exception=exception,
        rank=recording.rank,
        run_count=recording.run_count,
        watch_count=recording.watch_count,
        entry_count=recording.rows,
        value_bytes=recording.value_bytes,
        compacted=recording.compacted,
        version=recording.version,
    )
