"""`tfdbg-broker rm`: deletes finished recordings."""

from argparse import ArgumentParser, Namespace

from tfdbg_broker.cli.output.terminal import escape_text, format_size
from tfdbg_broker.errors import UserError
from tfdbg_broker.store import maintenance, open_store


def configure_parser(parser: ArgumentParser) -> None:
    """Add the arguments of `rm` to `parser`."""
    parser.add_argument("store", metavar="STORE", help="a directory")
    parser.add_argument(
        "recordings", nargs="*", metavar="RECORDING", help="an id, a position or a label from `ls`"
    )
    parser.add_argument("--recording", action="append", default=[], help="the same as RECORDING")


def run_command(arguments: Namespace) -> int:
    """Delete the recordings that `arguments` names, and return the exit code."""
    store = open_store(arguments.store)
    keys = [*arguments.recordings, *arguments.recording]
    # There is no default, and an empty shell variable must not select the last recording.
    if not keys or not all(key.strip() for key in keys):
        raise UserError("name the recording to delete: an id, a position or a label from `ls`")
    # Resolve all keys first, because each deletion shifts the positions of the other recordings.
    recording_ids = list(dict.fromkeys(store.resolve_id(key) for key in keys))
    readable = {recording.id: recording for recording in store.recordings}
    for recording_id in recording_ids:
        if recording_id in readable and readable[recording_id].status == "live":
            raise UserError(
                f"recording {recording_id} is live: end its client, or stop the broker, before deleting it"
            )
    for recording_id in recording_ids:
        directory = maintenance.get_recording_directory(store, recording_id)
        size = 0 if directory.is_symlink() else maintenance.measure_disk_usage(directory)
        maintenance.remove_recording(store.location, recording_id)
        label = f" ({readable[recording_id].opened.label})" if recording_id in readable else ""
        print(escape_text(f"Deleted {recording_id}{label}, which used {format_size(size)}."))
    return 0
