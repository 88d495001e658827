"""Compresses and deletes recordings that have ended. Both are safe to interrupt, and while a broker runs."""

import errno
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from tfdbg_broker.errors import UserError
from tfdbg_broker.proto.events import RecordingClosed
from tfdbg_broker.store.errors import DamagedStore
from tfdbg_broker.store.format import schema
from tfdbg_broker.store.io import locks
from tfdbg_broker.store.io.file_writer import BLOCK_BYTES, FileWriter
from tfdbg_broker.store.io.local_storage import LocalStorage
from tfdbg_broker.store.reader.recording import Recording
from tfdbg_broker.store.reader.store import Location, Store, open_store
from tfdbg_broker.store.writer.finalize import FinalArray, compress_array
from tfdbg_broker.store.writer.recording_writer import RecordingWriter, write_manifest
from tfdbg_broker.store.writer.table_writer import TableWriter
from tfdbg_broker.store.writer.value_writer import ValueWriter
from tfdbg_broker.store.writer.zarr_layout import ZarrLayoutWriter

ProgressCallback = Callable[[int, int], object]  # receives the processed and the total byte count
_THREAD_COUNT = min(os.cpu_count() or 1, 8) + 1  # one of them is usually waiting for the disk


def get_recording_directory(store: Store, recording_id: str) -> Path:
    """Return the directory of `recording_id` in `store`, which must be local."""
    if not isinstance(store.backend, LocalStorage):
        raise UserError(f"{store.location} can only be read: modify a copy of it in a local directory")
    return Path(store.backend.get_path(f"{schema.RECORDINGS}/{recording_id}"))


def measure_disk_usage(directory: Path) -> int:
    """Return the bytes allocated under `directory`, counting hard links once as `du` does."""
    sizes = {}
    for parent, subdirectories, file_names in os.walk(directory):
        for name in [*subdirectories, *file_names]:
            with suppress(FileNotFoundError):
                status = os.lstat(f"{parent}/{name}")
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def remove_recording(path: Location, key: str) -> None:
    """Delete the recording that `key` selects in the store at `path`, even if it is damaged.

    Readers see the whole recording or none of it.
    """
    store = open_store(path)
    directory = get_recording_directory(store, store.resolve_id(key))
    with _translate_os_errors(f"delete recording {directory.name}"):
        if directory.is_symlink():
            directory.unlink()
            return
        root = directory.parent.parent
        with ExitStack() as stack:
            try:
                stack.enter_context(
                    locks.acquire_lock(root, directory.name, _format_lock_conflict(directory.name))
                )
            except OSError as error:
                # Deleting must work on a full disk. A lock file that cannot be created has no holder.
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
            directory.rename(directory.with_name(f"{schema.TRASH_PREFIX}{secrets.token_hex(8)}"))
            (root / locks.get_lock_key(directory.name)).unlink(missing_ok=True)
        for trash in directory.parent.glob(f"{schema.TRASH_PREFIX}*"):  # also from interrupted calls
            with suppress(FileNotFoundError):
                shutil.rmtree(trash)


def compact_recording(
    store: Store, recording: Recording, progress: ProgressCallback = lambda *_: None
) -> None:
    """Compress `recording` in `store`, resuming an interrupted call. It stays readable throughout.

    `progress` receives the number of input bytes processed so far, and their total.
    """
    directory = get_recording_directory(store, recording.id)
    with _translate_os_errors(f"compact recording {recording.id}"):
        if not recording.manifest.sealed:
            _finalize_recording(store, recording)
        with locks.acquire_lock(directory.parent.parent, recording.id, _format_lock_conflict(recording.id)):
            recording, files = recording.refreshed(), FileWriter(str(directory))
            if not recording.manifest.sealed:
                raise UserError(_format_lock_conflict(recording.id))
            values = ZarrLayoutWriter(recording, ValueWriter(recording, files, lambda _: None), files)
            arrays = [*values.iter_arrays(), *TableWriter(recording, files).iter_arrays()]
            manifest = replace(recording.manifest, compacting=True, version=recording.version + 1)
            write_manifest(files, manifest)
            _compress_arrays(
                recording, files, [array for array in arrays if _should_compress(array)], progress
            )
            write_manifest(files, replace(manifest, compacted=True, version=manifest.version + 1))


def _finalize_recording(store: Store, recording: Recording) -> None:
    """Close and finalize `recording` in `store`, whose writer was killed."""
    runs = recording.runs
    last_activity = float(np.nanmax([recording.opened.started, *runs.started[-1:], *runs.ended[-1:]]))
    with RecordingWriter(store.location, recording.id) as writer:
        writer.apply(recording.refreshed().manifest.closed or RecordingClosed("interrupted", last_activity))
        writer.commit(writer.position)


def _should_compress(array: FinalArray) -> bool:
    return array.length > BLOCK_BYTES and array.spec.chunk_bytes <= schema.MAX_COMPRESSED_CHUNK_BYTES


def _compress_arrays(
    recording: Recording, files: FileWriter, arrays: list[FinalArray], progress: ProgressCallback
) -> None:
    total_bytes, done_bytes = sum(array.length for array in arrays), 0
    lock, is_stopped = threading.Lock(), threading.Event()
    damage_errors: list[DamagedStore] = []

    def report_progress(size: int) -> None:
        nonlocal done_bytes
        if is_stopped.is_set():
            raise CancelledError
        with lock:
            done_bytes += size
            progress(done_bytes, total_bytes)

    def compress_or_record_damage(array: FinalArray) -> None:
        try:
            is_low_on_space = shutil.disk_usage(files.directory).free < array.length * _THREAD_COUNT
            compress_array(recording.cache.chunks, files, array, True, is_low_on_space, report_progress)
        except DamagedStore as error:
            damage_errors.append(error)

    executor = ThreadPoolExecutor(_THREAD_COUNT)
    try:
        list(executor.map(compress_or_record_damage, arrays))
    finally:
        is_stopped.set()
        executor.shutdown(cancel_futures=True)
    if damage_errors:
        raise DamagedStore(f"{damage_errors[0]}. All intact arrays were compressed")


def _format_lock_conflict(recording_id: str) -> str:
    return f"recording {recording_id} is being written or compacted: try again when that has ended"


@contextmanager
def _translate_os_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot {action}: {error.strerror or error}") from None
