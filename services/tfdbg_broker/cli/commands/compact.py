"""`tfdbg-broker compact`: compresses finished recordings."""

import sys
from argparse import ArgumentParser, Namespace

from tqdm import tqdm

from tfdbg_broker.cli.output.terminal import escape_text, format_size
from tfdbg_broker.errors import UserError
from tfdbg_broker.store import Recording, Store, maintenance, open_store


def configure_parser(parser: ArgumentParser) -> None:
    """Add the arguments of `compact` to `parser`."""
    parser.add_argument("store", metavar="STORE", help="a directory")
    parser.add_argument(
        "--recording", help="an id, a position or a label from `ls` (default: all that have ended)"
    )


def run_command(arguments: Namespace) -> int:
    """Compress the recordings that `arguments` selects, and return the exit code."""
    store = open_store(arguments.store)
    is_selected = arguments.recording is not None
    recordings = [store.recording(arguments.recording)] if is_selected else store.recordings
    failures = [] if is_selected else list(store.unreadable.values())
    if not recordings and not failures:
        print(escape_text(f"{store.location} has no recordings."))
    for recording in recordings:
        if recording.status != "live":
            try:
                print(
                    escape_text(
                        f"{recording.id} ({recording.opened.label}): {_compact_recording(store, recording)}."
                    )
                )
            except UserError as error:
                failures.append(str(error))
        elif is_selected:
            failures.append(f"recording {recording.id} is live: compact it when its client has ended")
        else:
            print(escape_text(f"{recording.id} ({recording.opened.label}): skipped, because it is live."))
    if failures:
        raise UserError("; ".join(dict.fromkeys(failures)))
    return 0


def _compact_recording(store: Store, recording: Recording) -> str:
    """Compress `recording` of `store` with a progress bar, and describe the change in size."""
    directory = maintenance.get_recording_directory(store, recording.id)
    size_before = maintenance.measure_disk_usage(directory)
    if recording.compacted:
        return f"already compact, {format_size(size_before)}"
    # Update the bar often on a terminal, and rarely in a log file.
    interval = 0.1 if sys.stderr.isatty() else 10
    with tqdm(desc=recording.id, unit="B", unit_scale=True, leave=False, mininterval=interval) as bar:

        def update_progress(done: int, total: int) -> None:
            if bar.total != total:
                bar.reset(total)
            bar.update(done - bar.n)

        try:
            maintenance.compact_recording(store, recording, update_progress)
        except KeyboardInterrupt:
            bar.write(
                "Interrupted. All data is still readable, and the next `compact` resumes from here.",
                sys.stderr,
            )
            raise
    return f"{format_size(size_before)} to {format_size(maintenance.measure_disk_usage(directory))}"
