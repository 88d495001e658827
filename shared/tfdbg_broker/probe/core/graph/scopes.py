"""Each thread's stack of scopes: layers, modules and `probe.scope` blocks."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tfdbg_broker.errors import UserError


class _ScopeStack(threading.local):
    def __init__(self) -> None:
        self.paths = [""]


_stack = _ScopeStack()


def join(scope: str, name: str) -> str:
    """Return the path of `name` inside `scope`. Either may be empty."""
    return f"{scope}/{name}" if scope and name else scope or name


def get_current() -> str:
    """Return the path of this thread's innermost scope."""
    return _stack.paths[-1]


def push(path: str) -> None:
    """Enter the scope with the absolute `path`. To nest a name, pass `join(get_current(), name)`."""
    _stack.paths.append(path)


def pop() -> None:
    """Leave the innermost scope, if there is one."""
    if len(_stack.paths) > 1:
        _stack.paths.pop()


@contextmanager
def enter_absolute(path: str) -> Iterator[None]:
    """Enter the scope with the absolute `path` for the duration of the block."""
    depth = len(_stack.paths)
    push(path)
    try:
        yield
    finally:
        del _stack.paths[depth:]


def normalize_name(name: object) -> str:
    """Return the user's scope `name` without extra spaces or slashes, or raise `UserError`."""
    if not isinstance(name, str):
        raise UserError(
            f'a scope needs a name, as in probe.scope("attention"), but got {type(name).__name__}'
        )
    normalized = "/".join(filter(None, map(str.strip, name.split("/"))))
    if not 0 < len(normalized) <= 256:
        raise UserError(f"a scope's name must have from 1 to 256 characters, but has {len(normalized)}")
    return normalized
