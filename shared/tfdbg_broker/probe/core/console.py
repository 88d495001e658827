"""Prints a probe's messages."""

import contextlib
import sys


def print_message(text: str) -> None:
    """Print `text` to standard error, with the product's prefix."""
    # The text may quote a listener that is not trusted, so control characters are removed.
    text = "".join(character if character.isprintable() or character == "\n" else " " for character in text)
    # Training must continue after its terminal is closed.
    with contextlib.suppress(OSError, ValueError):
        print(f"tfdbg-broker: {text}", file=sys.stderr, flush=True)
