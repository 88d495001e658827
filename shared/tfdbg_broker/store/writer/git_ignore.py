"""Makes git ignore a store's recordings, and none of the user's files in the same directories."""

from pathlib import Path

from tfdbg_broker.common.private_files import IGNORE_FILE, is_ignored, write_ignore_file
from tfdbg_broker.store.format import schema
from tfdbg_broker.store.format.versions import FORMAT_KEY

_ROOT_FILES = (IGNORE_FILE, schema.METADATA, "connection.json", "policy.json")


def ignore_root_files(root: Path, was_empty: bool) -> None:
    """Give the new store `root` a `.gitignore`, unless it has one. It covers everything if `was_empty`."""
    names = [*_ROOT_FILES, f"{schema.RECORDINGS}/{schema.METADATA}"]
    write_ignore_file(root, ["*"] if was_empty else [f"/{name}" for name in names])


def ignore_recordings(root: Path) -> None:
    """Ignore what the store `root` has under `recordings`, where its own `.gitignore` does not."""
    if is_ignored(root, schema.RECORDINGS):
        return
    directory = root / schema.RECORDINGS
    write_ignore_file(directory, [f"/{IGNORE_FILE}", f"/{schema.METADATA}", f"/{schema.TRASH_PREFIX}*"])
    for entry in directory.iterdir():
        if not (entry / IGNORE_FILE).exists() and _is_recording(entry):
            write_ignore_file(entry)


def ignore_recording(root: Path, recording_id: str) -> None:
    """Make the directory of `recording_id` ignore itself, unless the store `root` already ignores it."""
    if not is_ignored(root, schema.RECORDINGS):
        write_ignore_file(root / schema.RECORDINGS / recording_id)


def _is_recording(directory: Path) -> bool:
    manifest = directory / schema.METADATA
    return not directory.is_symlink() and manifest.is_file() and FORMAT_KEY.encode() in manifest.read_bytes()
