"""Writer locks on a store and on its recordings. The kernel releases them when a process dies.

Each is an `flock` on a regular file that is open for writing, the only operation that an NFS client sends to
its server. Lock files are outside the Zarr hierarchy and outlive their holders, so that all hosts lock
the same inode.
"""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tfdbg_broker.common.private_files import PRIVATE_DIRECTORY, create_private_directory
from tfdbg_broker.errors import UserError

# Readers hold a lock briefly to test it, and the lock of a killed process is not released instantly.
_ACQUIRE_TIMEOUT_SECONDS = 0.3
_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK
_UNSUPPORTED_ERRNOS = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL}


def get_lock_key(recording_id: str) -> str:
    """Return the key of the lock file of `recording_id`, or of the store's lock file if it is empty."""
    return f"{PRIVATE_DIRECTORY}/{recording_id}.lock"


@contextmanager
def acquire_lock(root: Path, recording_id: str, conflict_message: str) -> Iterator[None]:
    """Lock `recording_id` in the store `root`, or the store itself if it is empty.

    Raise a UserError with `conflict_message` when another process holds the lock.
    """
    path = root / get_lock_key(recording_id)
    if path.parent.is_symlink() or not path.parent.is_dir():
        create_private_directory(root)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | _OPEN_FLAGS, 0o600)
    try:
        if not _acquire_exclusive_lock(descriptor, root):
            raise UserError(conflict_message)
        yield
    finally:
        os.close(descriptor)


def is_locked(path: str) -> bool:
    """Return whether a writer holds the lock file at `path`. This needs no write permission."""
    descriptor = os.open(path, os.O_RDONLY | _OPEN_FLAGS)
    try:
        return not _try_flock(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


def _acquire_exclusive_lock(descriptor: int, root: Path) -> bool:
    deadline = time.monotonic() + _ACQUIRE_TIMEOUT_SECONDS
    try:
        while not _try_flock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        raise UserError(
            f"the file system of {root} does not support flock ({error.strerror}), which keeps a second "
            "writer from corrupting a recording: use a store on a local disk, or mount this one with locking "
            "(NFS: the lock service running; Lustre: -o flock)"
        ) from None
    return True


def _try_flock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):  # SMB reports a conflict as EACCES
        return False
    return True
