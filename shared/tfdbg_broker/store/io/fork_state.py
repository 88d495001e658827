"""Tracks whether this process inherited obstore through a fork, which its runtime does not survive."""

import os
import sys

_has_inherited_obstore = False


def has_inherited_obstore() -> bool:
    """Return whether obstore was loaded before a fork, so that a request from this process would hang."""
    return _has_inherited_obstore


def _record_fork() -> None:
    global _has_inherited_obstore
    _has_inherited_obstore = "obstore" in sys.modules


os.register_at_fork(after_in_child=_record_fork)
