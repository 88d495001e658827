"""Finds the dumps under a directory, and writes each into a store."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from tfdbg_broker.common import limits
from tfdbg_broker.common.recording_id import generate_recording_id
from tfdbg_broker.errors import UserError
from tfdbg_broker.importers.base import Dump, ImportProgress, make_printable
from tfdbg_broker.importers.debugger_v2.dump import find_v2_dumps
from tfdbg_broker.importers.session_dump import SessionDump, is_run_directory
from tfdbg_broker.proto import events as ev
from tfdbg_broker.store.maintenance import remove_recording
from tfdbg_broker.store.writer.recording_writer import RecordingWriter
from tfdbg_broker.store.writer.store_setup import create_store

_COMMIT_BYTES = 64 * limits.MIB
_ENTRY_OVERHEAD_BYTES = 200  # the approximate size of an entry without its value
_MAX_SEARCH_DEPTH = 4  # bounds the search, so that a wrong directory such as $HOME fails quickly
_EXPECTED_DIRECTORY = (
    "expected the directory passed to DumpingDebugWrapperSession (with run_* subdirectories), "
    "or to enable_dump_debug_info (with tfdbg_events.* files)"
)


class ImportResult(Struct):
    """The outcome of importing one dump. Its field names are the keys of `import --json`."""

    folder: str
    recording: str | None  # None if the dump has no entries
    runs: int
    entries: int
    skipped: int  # files and records that could not be read
    notes: list[str]


def find_dumps(directory: str | Path) -> list[Dump]:
    """Return the dumps of both formats under `directory`. Raise `UserError` if there are none."""
    root = Path(directory).expanduser()
    if not root.is_dir():
        cause = "is not a directory" if root.exists() else "does not exist"
        raise UserError(f"{directory} {cause}: {_EXPECTED_DIRECTORY}")
    dumps: list[Dump] = []
    sessions = defaultdict(list)
    for parent, subdirectories, files in os.walk(root):
        current = Path(parent)
        subdirectories.sort()
        dumps += find_v2_dumps(current, files)
        if is_run_directory(subdirectories + files):
            sessions[current if current == root else current.parent].append(current)
            subdirectories.clear()
        elif len(current.relative_to(root).parts) >= _MAX_SEARCH_DEPTH or "zarr.json" in files:
            subdirectories.clear()
    dumps += [SessionDump(parent, run_directories) for parent, run_directories in sessions.items()]
    if not dumps:
        hint = "; TensorBoard's event files contain no debug data" if any(root.glob("events.out.*")) else ""
        raise UserError(f"{directory} contains no TensorFlow debug dump: {_EXPECTED_DIRECTORY}{hint}")
    return dumps


def import_dump(dump: Dump, store: str | Path, advance: Callable[[int], object] = int) -> ImportResult:
    """Write `dump` into `store` as a new recording, which is removed if the import fails.

    `advance` is called with each number of bytes read. Their sum is at most `dump.size`.
    """
    path, recording_id, progress = (
        create_store(Path(store).expanduser()),
        generate_recording_id(),
        ImportProgress(advance),
    )
    try:
        with RecordingWriter(path, recording_id) as writer:
            notes = _write_events(dump, writer, progress)
            result = ImportResult(
                make_printable(str(dump.directory)),
                recording_id,
                writer.run_count,
                writer.row_count,
                progress.skipped_count,
                notes,
            )
    except BaseException as error:
        _discard_recording(path, recording_id)
        if isinstance(error, OSError):
            raise UserError(f"cannot write to {store}: {error.strerror or error}") from None
        raise
    if not result.entries:
        _discard_recording(path, recording_id)
        result.recording = None
    return result


def _discard_recording(path: Path, recording_id: str) -> None:
    with contextlib.suppress(UserError, OSError):
        remove_recording(path, recording_id)


def _write_events(dump: Dump, writer: RecordingWriter, progress: ImportProgress) -> list[str]:
    """Write the events of `dump` to `writer`, close the recording, and return the texts of its notices.

    `progress` tracks the reading. The parts that it counts as skipped get a notice.
    """
    notes, end_time, uncommitted_bytes = {}, 0.0, 0
    for event in dump.read_events(progress):
        writer.apply(event)
        if isinstance(event, ev.EntryBatch):
            uncommitted_bytes += sum(
                _ENTRY_OVERHEAD_BYTES + (entry.data.nbytes if entry.data else 0) for entry in event.entries
            )
        elif isinstance(event, ev.RunEnded):
            end_time = event.time
        elif isinstance(event, ev.Notice):
            notes[event.code] = event.text
        if uncommitted_bytes > _COMMIT_BYTES:
            writer.commit(ev.Position())
            uncommitted_bytes = 0
    if progress.skipped_count:
        notes["skipped"] = (
            f"Parts of the dump could not be read, and were skipped. The first was {progress.first_error}."
        )
        writer.apply(ev.Notice("skipped", notes["skipped"], progress.skipped_count))
    writer.apply(ev.RecordingClosed("finished", end_time))
    writer.commit(ev.Position())
    return list(notes.values())
