"""Keeps a store's own files out of git without editing a `.gitignore` that belongs to the user."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tfdbg_broker.common.atomic_write import stage_replacement, write_atomically

PRIVATE_DIRECTORY = ".tfdbg-broker"  # in the store's root: lock files, and secrets that git would list
IGNORE_FILE = ".gitignore"


def write_ignore_file(directory: Path, patterns: Iterable[str] = ("*",)) -> None:
    """Create a `.gitignore` with `patterns` in `directory`, unless that name exists."""
    path = directory / IGNORE_FILE
    with suppress(FileExistsError):
        file = path.open("x")
        try:
            with file:
                file.writelines(f"{pattern}\n" for pattern in patterns)
        except OSError:
            path.unlink()  # an empty file from a full disk would never be rewritten
            raise


def is_ignored(directory: Path, name: str) -> bool:
    """Return whether the `.gitignore` in `directory` certainly covers its entry `name`."""
    path = directory / IGNORE_FILE
    try:
        if path.is_symlink() or not path.is_file():  # git does not follow a link with this name
            return False
        patterns = path.read_text(errors="replace").splitlines()
    except OSError:
        return False
    has_negation = any(pattern.startswith("!") for pattern in patterns)
    return not has_negation and ("*" in patterns or f"/{name}" in patterns)


def create_private_directory(root: Path) -> Path:
    """Create the owner-only directory of the store `root` that ignores itself in git, and return it."""
    directory = root / PRIVATE_DIRECTORY
    with suppress(FileExistsError):
        directory.mkdir(0o700)
    if directory.is_symlink() or not directory.is_dir():  # a link would lead writes out of the store
        raise OSError(f"{directory} is not a plain directory")
    write_ignore_file(directory)
    return directory


def write_secret_file(root: Path, name: str, text: str) -> None:
    """Atomically make `text` readable at `root / name`, by its owner only and never by `git add`.

    Where git would list `name`, it is a symbolic link into the private directory.
    """
    directory = create_private_directory(root)
    if is_ignored(root, name):
        write_atomically(root / name, text.encode(), mode=0o600, temporary_directory=directory)
        return
    write_atomically(directory / name, text.encode(), mode=0o600)
    try:
        with stage_replacement(root / name, temporary_directory=directory) as link_path:
            os.symlink(f"{PRIVATE_DIRECTORY}/{name}", link_path)
    except OSError:  # the file system has no symbolic links; `read_secret_file` finds the private copy
        (root / name).unlink(missing_ok=True)


def read_secret_file(root: Path, name: str) -> bytes:
    """Return what `write_secret_file` wrote as `name` in `root`, or raise FileNotFoundError."""
    with suppress(FileNotFoundError):
        return (root / name).read_bytes()
    return (root / PRIVATE_DIRECTORY / name).read_bytes()


def remove_secret_file(root: Path, name: str) -> None:
    """Delete what `write_secret_file` wrote as `name` in `root`, if it exists."""
    (root / name).unlink(missing_ok=True)
    (root / PRIVATE_DIRECTORY / name).unlink(missing_ok=True)
