"""Keeps an error in the probe's own code from propagating into the program."""

import os
import traceback
from collections.abc import Callable

_MAX_MESSAGE_CHARS = 300


class ErrorBoundary:
    """A reusable context that passes each `Exception` to `handle_error` and suppresses it."""

    def __init__(self, handle_error: Callable[[Exception], None]) -> None:
        self._handle_error = handle_error

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, error_traceback: object) -> bool:
        if isinstance(error, Exception):
            self._handle_error(error)
            return True
        return False


def describe_error(error: Exception) -> str:
    """Return the type, innermost location and message of `error`, on one line."""
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    location = "".join(f" at {os.path.basename(frame.filename)}:{frame.lineno}" for frame in frames)
    return f"{type(error).__name__}{location}: {str(error).strip()[:_MAX_MESSAGE_CHARS]}".replace("\n", " ")
