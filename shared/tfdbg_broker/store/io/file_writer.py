"""Writes the files of one recording. No file stays open, so the descriptor limit does not limit watches."""

import errno
import fcntl
import mmap
import os
import shutil
import threading
from collections import deque
from collections.abc import Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from tfdbg_broker.common import limits
from tfdbg_broker.common.atomic_write import write_atomically
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.store.errors import DamagedStore
from tfdbg_broker.store.format import schema

Data = bytes | memoryview

BLOCK_BYTES = 4096
# From this size a write bypasses the page cache, whose copying takes processor time from training.
DIRECT_BYTES = 128 * limits.KIB
_THREAD_COUNT = 4
_STAGING_BYTES = 2 * limits.MIB
_MAX_IN_FLIGHT_BYTES = 256 * limits.MIB
_DIRECT_FLAG = getattr(os, "O_DIRECT", 0)
_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK

_executor = ThreadPoolExecutor(_THREAD_COUNT, "store-writer")
_thread_state = threading.local()


class FileWriter:
    """Writes files by key under `directory`. Large writes run in background threads."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._jobs: deque[tuple[Future[None], int]] = deque()
        self._in_flight_bytes = 0
        self._pending_keys: set[str] = set()  # files with background writes in progress
        self._pending_links: list[tuple[str, str]] = []

    def get_path(self, key: str) -> str:
        """Return the path of `key`."""
        return f"{self.directory}/{key}"

    def write(self, key: str, offset: int, buffers: Sequence[Data], size: int) -> None:
        """Write `buffers`, of `size` bytes in total, at `offset` in the file `key`.

        The buffers must not change until `wait_for_writes` or `cancel_writes` returns.
        """
        path = f"{self.directory}/{key}"
        has_pending_writes = key in self._pending_keys
        if size < DIRECT_BYTES:
            descriptor = _open_for_append(path, 0 if has_pending_writes else offset)
            try:
                _write_all(descriptor, b"".join(buffers), offset)
            finally:
                os.close(descriptor)
            return
        if offset and not has_pending_writes:
            os.close(_open_for_append(path, offset))
        while self._in_flight_bytes > _MAX_IN_FLIGHT_BYTES:
            self._wait_for_oldest_write()
        self._jobs.append((_executor.submit(_write_direct, path, offset, buffers), size))
        self._pending_keys.add(key)
        self._in_flight_bytes += size

    def read(self, key: str, size: int) -> bytes:
        """Return the first `size` bytes of the file `key`, or raise OSError if it is shorter."""
        with open(os.open(self.get_path(key), _READ_FLAGS), "rb") as file:
            if len(data := file.read(size)) < size:
                raise _build_truncation_error(self.get_path(key))
        return data

    def link_chunk(self, source: str, target: str) -> None:
        """Make `target` a hard link to `source`, once `wait_for_writes` has completed `source`."""
        self._pending_links.append((self.get_path(source), self.get_path(target)))

    def wait_for_writes(self) -> None:
        """Wait for all background writes, raise the first error, and create the pending links."""
        while self._jobs:
            self._wait_for_oldest_write()
        self._pending_keys.clear()
        links, self._pending_links = self._pending_links, []
        for source, target in links:
            link_or_copy(source, target)

    def cancel_writes(self) -> None:
        """Cancel the background writes that have not started, and wait for the others."""
        for job, _ in self._jobs:
            job.cancel()
        while self._jobs:
            if not (job := self._jobs.pop()[0]).cancelled():
                job.exception()

    def _wait_for_oldest_write(self) -> None:
        self._jobs[0][0].result()
        self._in_flight_bytes -= self._jobs.popleft()[1]

    def create_node(self, key: str, metadata: bytes) -> None:
        """Create the Zarr group or array `key` if it is absent, and write its `metadata`."""
        try:
            os.mkdir(self.get_path(key), 0o700)
        except FileExistsError:
            self.check_directory(key)
        self.write_metadata(key, metadata)

    def has_directory(self, key: str) -> bool:
        """Return whether `key` is a directory. A symbolic link in its path is an error."""
        self.check_directory(key)
        return os.path.isdir(self.get_path(key))

    def check_directory(self, key: str) -> None:
        """Reject a symbolic link at `key` or a parent, which would redirect writes out of the store."""
        while key:
            if os.path.islink(self.get_path(key)):
                raise DamagedStore(f"{self.get_path(key)} is not a plain directory, so it is not written")
            key = key.rpartition("/")[0]

    def write_metadata(self, key: str, metadata: bytes) -> None:
        """Overwrite the `zarr.json` of `key` with `metadata`, padded with spaces to the old length.

        One write in place is many times faster than a rename.
        """
        descriptor = os.open(self.get_path(f"{key}/{schema.METADATA}"), _WRITE_FLAGS, 0o600)
        try:
            _write_all(descriptor, metadata.ljust(os.lseek(descriptor, 0, os.SEEK_END)), 0)
        finally:
            os.close(descriptor)

    def resize_file(self, key: str, size: int) -> None:
        """Truncate or zero-extend the existing file `key` to `size` bytes."""
        descriptor = os.open(self.get_path(key), _WRITE_FLAGS & ~os.O_CREAT)
        try:
            os.ftruncate(descriptor, size)
        finally:
            os.close(descriptor)

    def get_size(self, key: str) -> int:
        """Return the size of the file `key`, or -1 if it is absent."""
        try:
            return os.lstat(self.get_path(key)).st_size
        except FileNotFoundError:
            return -1

    def get_inode(self, key: str) -> int | None:
        """Return the inode number of the file `key`, or None if it is absent."""
        try:
            return os.lstat(self.get_path(key)).st_ino
        except FileNotFoundError:
            return None

    def move_path(self, source: str, target: str) -> None:
        """Rename the file or directory `source` to `target`."""
        os.rename(self.get_path(source), self.get_path(target))

    def sync_directory(self, key: str) -> None:
        """Flush the entries of the directory `key` to disk."""
        descriptor = os.open(self.get_path(key), os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def remove_file(self, key: str) -> None:
        """Delete the file `key`, if it exists."""
        with suppress(FileNotFoundError):
            os.unlink(self.get_path(key))

    def remove_directories(self, key: str, keep: Container[str]) -> None:
        """Delete the directories under `key`, except those whose keys are in `keep`."""
        for entry in list(os.scandir(self.get_path(key))):
            if entry.is_dir(follow_symlinks=False) and f"{key}/{entry.name}" not in keep:
                shutil.rmtree(entry.path)

    def get_file_sizes(self, key: str) -> dict[str, int]:
        """Return the size of each regular file in the directory `key`, by key."""
        try:
            entries = [
                entry for entry in os.scandir(self.get_path(key)) if entry.is_file(follow_symlinks=False)
            ]
        except FileNotFoundError:
            return {}
        return {f"{key}/{entry.name}": entry.stat().st_size for entry in entries}


def replace_file(path: str, data: Data, durable: bool = False) -> None:
    """Atomically replace `path`, in a recording that the caller has locked, with `data`.

    With `durable`, the data is synced to disk before the rename.
    """
    write_atomically(path, data, durable=durable, single_writer=True)


def round_up_to_blocks(size: int) -> int:
    """Return the disk space that a file of `size` bytes occupies."""
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


def link_or_copy(source: str, target: str) -> None:
    """Create `target` as a hard link to `source`, or as a copy if linking fails."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # the link count is at its limit, or the file system has no hard links
        with open(os.open(source, _READ_FLAGS), "rb") as file:
            replace_file(target, file.read())


def _build_truncation_error(path: str) -> OSError:
    return OSError(errno.EIO, f"chunk file {path} was deleted or truncated by another process")


def _open_for_append(path: str, offset: int) -> int:
    """Open `path` for a write at `offset`. A shorter file is an error: the hole would read as zeros."""
    descriptor = os.open(path, _WRITE_FLAGS, 0o600)
    if offset and os.lseek(descriptor, 0, os.SEEK_END) < offset:
        os.close(descriptor)
        raise _build_truncation_error(path)
    return descriptor


def _write_all(descriptor: int, data: Data, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def _write_direct(path: str, offset: int, buffers: Sequence[Data]) -> None:
    descriptor = os.open(path, _WRITE_FLAGS, 0o600)
    try:
        arrays = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
        if len(arrays) == 1 and (arrays[0].ctypes.data - offset) % BLOCK_BYTES == 0:
            _write_aligned(descriptor, arrays[0].data, offset)
        else:
            _write_staged(descriptor, arrays, offset)
    finally:
        os.close(descriptor)


def _write_staged(descriptor: int, arrays: list[Array], offset: int) -> None:
    """Write `arrays` to `descriptor` at `offset`, through a buffer with the file's block alignment."""
    if not hasattr(_thread_state, "staging_buffer"):
        _thread_state.staging_buffer = np.frombuffer(mmap.mmap(-1, _STAGING_BYTES), np.uint8)
    staging_buffer: Array = _thread_state.staging_buffer
    start = end = offset % BLOCK_BYTES
    for array in arrays:
        while len(array):
            count = min(len(array), _STAGING_BYTES - end)
            staging_buffer[end : end + count] = array[:count]
            array, end = array[count:], end + count
            if end == _STAGING_BYTES:
                _write_aligned(descriptor, staging_buffer[start:].data, offset)
                start, end, offset = 0, 0, offset + end - start
    _write_aligned(descriptor, staging_buffer[start:end].data, offset)


def _write_aligned(descriptor: int, data: memoryview, offset: int) -> None:
    """Write `data` to `descriptor` at `offset`.

    Its whole blocks use direct I/O, and its unaligned ends go through the page cache.
    """
    start = min(-offset % BLOCK_BYTES, len(data))
    stop = start + (len(data) - start) // BLOCK_BYTES * BLOCK_BYTES
    _write_all(descriptor, data[:start], offset)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, _DIRECT_FLAG)
        _write_all(descriptor, data[start:stop], offset + start)
    except OSError:  # direct I/O is unsupported; any other error recurs in the write below
        stop = start
    fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    _write_all(descriptor, data[stop:], offset + stop)
