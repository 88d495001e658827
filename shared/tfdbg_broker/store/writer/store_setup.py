"""Creates and locks a store, and finds the recordings that a crash left open."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tfdbg_broker.common.atomic_write import write_atomically
from tfdbg_broker.errors import UserError
from tfdbg_broker.store.format import schema
from tfdbg_broker.store.format.versions import FORMAT_KEY, FORMAT_VERSION
from tfdbg_broker.store.format.zarr_metadata import encode_group_metadata
from tfdbg_broker.store.io import locks
from tfdbg_broker.store.io.local_storage import LocalStorage
from tfdbg_broker.store.reader.store import Location, check_store_root, open_store
from tfdbg_broker.store.writer import git_ignore


def create_store(path: Location) -> Path:
    """Create an owner-only store at `path` unless one exists, and return its root. Other files are kept."""
    root = Path(path).expanduser()
    if "://" in os.fspath(path):
        raise UserError(
            f"a store is written to a directory, not to the URL {os.fspath(path)}: copy it there afterwards"
        )
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        if not (root / schema.METADATA).exists():
            _initialize_root(root)
        check_store_root(LocalStorage(str(root)))
        _create_group(root / schema.RECORDINGS, {})
        if not os.access(root, os.W_OK) or not os.access(root / schema.RECORDINGS, os.W_OK):
            raise UserError(f"cannot write to the store {root}: permission denied, or a read-only disk")
        with suppress(OSError):  # a full disk must not prevent a broker from starting
            git_ignore.ignore_recordings(root)
    except FileExistsError:
        raise UserError(f"cannot create a store at {root}: it is a file, not a directory") from None
    except OSError as error:
        raise UserError(f"cannot write to the store {root}: {error.strerror}") from None
    return root


@contextmanager
def lock_store(path: Location) -> Iterator[None]:
    """Hold the broker's lock on the store at `path`, or raise a UserError if another process holds it."""
    conflict_message = f"another broker is using the store {path}: stop it, or pass another --store"
    with ExitStack() as stack:
        try:
            stack.enter_context(locks.acquire_lock(Path(path), "", conflict_message))
        except OSError as error:
            raise UserError(f"cannot lock the store {path}: {error.strerror or error}") from None
        yield


def find_unclosed_recordings(path: Location) -> list[str]:
    """Return the ids of the recordings in the store at `path` that have no writer and are not finalized.

    Committing `RecordingClosed` to one finalizes it, so that plain Zarr reads its arrays.
    """
    store = open_store(path)
    return [
        recording_id
        for recording_id, manifest in store.read_manifests().items()
        if not manifest.sealed and not store.backend.is_locked(f"{schema.RECORDINGS}/{recording_id}")
    ]


def _initialize_root(root: Path) -> None:
    # TensorBoard's users pass a --logdir that is in use, where only the store's own files may be ignored.
    was_empty = not any(root.iterdir())
    if was_empty:
        root.chmod(0o700)
    git_ignore.ignore_root_files(root, was_empty)
    _create_group(root, {FORMAT_KEY: FORMAT_VERSION})


def _create_group(directory: Path, attributes: dict[str, int]) -> None:
    """Create a Zarr group with `attributes` in `directory`. Several services may do so concurrently."""
    directory.mkdir(0o700, exist_ok=True)
    if not (directory / schema.METADATA).exists():
        write_atomically(directory / schema.METADATA, encode_group_metadata(attributes))
