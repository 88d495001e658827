"""The interface through which a store is read, and its implementation for a local directory."""

import errno
import mmap
import os
import stat
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np

from tfdbg_broker.common import limits
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.store.errors import DamagedStore, StoreAccessError
from tfdbg_broker.store.io import locks

_MIN_MAPPED_BYTES = 128 * limits.KIB  # below this a copy is cheaper than a mapping


class StorageBackend(Protocol):
    """Read access to a store's files by key, which is a path relative to the store."""

    location: str
    is_local: bool

    def read(self, key: str, start: int, stop: int, mapped: bool = False) -> Array | None:
        """Return bytes `start` to `stop` of `key`, fewer if the file is shorter, or None if it is absent.

        `mapped` allows a read-only mapping of the file, which must not be kept: it holds a descriptor.
        """

    def list_directories(self, key: str) -> list[str]:
        """Return the names of the directories directly under `key`."""

    def is_locked(self, key: str) -> bool | None:
        """Return whether a writer holds the recording directory `key`, or the store for an empty `key`.

        None means that its lock file exists but cannot be tested.
        """

    def run_for_each[Item](self, function: Callable[[Item], None], items: Iterable[Item]) -> None:
        """Call `function` on each of `items`, concurrently where that hides latency."""


class LocalStorage:
    """A `StorageBackend` that follows no symbolic link, so an untrusted store cannot expose other files."""

    is_local = True

    def __init__(self, root: str) -> None:
        self.location = root
        self._root = os.path.realpath(root)
        self._checked_directories = {""}

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalStorage, (self._root,)

    def get_path(self, key: str) -> str:
        """Return the absolute path of `key`, after checking that no parent of it is a symbolic link."""
        self._check_directory(key.rpartition("/")[0])
        return f"{self._root}/{key}"

    def _check_directory(self, key: str) -> None:
        if key not in self._checked_directories:
            if not stat.S_ISDIR(os.lstat(self.get_path(key)).st_mode):
                raise DamagedStore(f"{key} in {self.location} is not a plain directory, so it is not read")
            self._checked_directories.add(key)

    def read(self, key: str, start: int, stop: int, mapped: bool = False) -> Array | None:
        """Read bytes `start` to `stop` of the regular file `key`, or map them if `mapped` allows."""
        try:
            descriptor = os.open(self.get_path(key), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                status = os.fstat(descriptor)
                if not stat.S_ISREG(status.st_mode):
                    raise OSError(errno.ELOOP, "")
                return _read_range(descriptor, start, min(stop, status.st_size), mapped)
            finally:
                os.close(descriptor)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise DamagedStore(
                    f"{key} in {self.location} is not a plain file, so it is not read"
                ) from None
            raise StoreAccessError(f"cannot read {key} in {self.location}: {error.strerror}") from None

    def list_directories(self, key: str) -> list[str]:
        """Return the names of the directories directly under `key`."""
        try:
            return [entry.name for entry in os.scandir(self.get_path(f"{key}/")) if entry.is_dir()]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise StoreAccessError(f"cannot read {key} in {self.location}: {error.strerror}") from None

    def is_locked(self, key: str) -> bool | None:
        """Test the lock file that belongs to the directory `key`."""
        try:
            return locks.is_locked(self.get_path(locks.get_lock_key(key.rpartition("/")[2])))
        except (FileNotFoundError, NotADirectoryError, DamagedStore):  # no writer has a lock file here
            return False
        except OSError:
            return None

    def run_for_each[Item](self, function: Callable[[Item], None], items: Iterable[Item]) -> None:
        """Call `function` on each of `items` in turn."""
        for item in items:
            function(item)


def _read_range(descriptor: int, start: int, stop: int, mapped: bool) -> Array:
    if mapped and stop - start >= _MIN_MAPPED_BYTES:
        page_start = start - start % mmap.ALLOCATIONGRANULARITY
        mapping = mmap.mmap(descriptor, stop - page_start, access=mmap.ACCESS_READ, offset=page_start)
        return np.frombuffer(mapping, np.uint8, offset=start - page_start)
    data = np.empty(max(stop - start, 0), np.uint8)
    read_bytes = 0
    while read_bytes < len(data) and (
        count := os.preadv(descriptor, [data[read_bytes:].data], start + read_bytes)
    ):
        read_bytes += count
    return data[:read_bytes]


def read_metadata(backend: StorageBackend, key: str) -> bytes | None:
    """Return the contents of the metadata file `key` in `backend`, or None if it is absent."""
    data = backend.read(key, 0, 16 * limits.MIB)
    return None if data is None else data.tobytes()
