"""Calls handlers of live objects when the interpreter exits, and in a forked child."""

import atexit
import os
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary


class _ProcessHandlers(NamedTuple):
    at_exit: Callable[[Any], None]
    in_child: Callable[[Any], None]


_handlers: WeakKeyDictionary[object, _ProcessHandlers] = WeakKeyDictionary()


def register_handlers[T](owner: T, at_exit: Callable[[T], None], in_child: Callable[[T], None]) -> None:
    """Call `at_exit` at exit and `in_child` after a fork, with `owner`, which is referenced weakly."""
    _handlers[owner] = _ProcessHandlers(at_exit, in_child)


@atexit.register
def _call_exit_handlers() -> None:
    for owner, handlers in list(_handlers.items()):
        handlers.at_exit(owner)


def _call_fork_handlers() -> None:
    for owner, handlers in list(_handlers.items()):
        handlers.in_child(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_call_fork_handlers)
