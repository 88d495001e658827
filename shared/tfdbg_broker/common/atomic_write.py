"""Replaces files atomically: readers see the old or the new file, even after a crash."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

_PathArgument = str | os.PathLike[str]


@contextmanager
def stage_replacement(
    path: _PathArgument, *, temporary_directory: _PathArgument | None = None, single_writer: bool = False
) -> Iterator[str]:
    """Yield an unused temporary path, and rename what the block creates there to `path`.

    The temporary file is in `temporary_directory`, which defaults to the directory of `path`, and is
    deleted if the block raises. With `single_writer`, the caller guarantees exclusive access to `path`,
    so the temporary name is fixed and a file that a crash left behind is overwritten instead of leaked.
    """
    directory, name = os.path.split(path)
    stem = name if single_writer else secrets.token_hex(8)
    temporary_path = os.path.join(temporary_directory or directory, f".{stem}.partial")
    if single_writer:
        with suppress(FileNotFoundError):
            os.unlink(temporary_path)
    try:
        yield temporary_path
        os.replace(temporary_path, path)
    except BaseException:
        with suppress(OSError):  # on a full disk, the partial file would occupy the remaining space
            os.unlink(temporary_path)
        raise


@contextmanager
def open_atomically(
    path: _PathArgument,
    *,
    mode: int = 0o600,
    durable: bool = False,
    temporary_directory: _PathArgument | None = None,
    single_writer: bool = False,
) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` when the block ends without an exception.

    The file has the permissions `mode`, less the umask. With `durable`, its data is synced to disk before
    the rename. `temporary_directory` and `single_writer` are passed to `stage_replacement`.
    """
    with (
        stage_replacement(path, temporary_directory=temporary_directory, single_writer=single_writer) as name,
        open(name, "xb", opener=lambda file_path, flags: os.open(file_path, flags, mode)) as file,
    ):
        yield file
        if durable:
            file.flush()
            os.fsync(file.fileno())


def write_atomically(
    path: _PathArgument,
    data: bytes | memoryview,
    *,
    mode: int = 0o600,
    durable: bool = False,
    temporary_directory: _PathArgument | None = None,
    single_writer: bool = False,
) -> None:
    """Replace `path` with a file that contains `data`.

    `mode`, `durable`, `temporary_directory` and `single_writer` are passed to `open_atomically`.
    """
    with open_atomically(
        path, mode=mode, durable=durable, temporary_directory=temporary_directory, single_writer=single_writer
    ) as file:
        file.write(data)
