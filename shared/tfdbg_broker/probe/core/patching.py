"""Temporary replacements for attributes of a framework's modules and classes."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


class PatchSet:
    """Replaced attributes, which are restored together. It is true while it holds any."""

    def __init__(self) -> None:
        self._originals: list[tuple[Any, str, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._originals)

    def replace_attribute(self, owner: Any, name: str, replacement: Any) -> None:
        """Set the existing attribute `name` of `owner` to `replacement` until `restore_all` is called."""
        # The entry in `__dict__` is preferred because `getattr` would unwrap a static or class method.
        namespace = getattr(owner, "__dict__", {})
        original = namespace[name] if name in namespace else getattr(owner, name)
        setattr(owner, name, replacement)
        self._originals.append((owner, name, original))

    def restore_all(self) -> None:
        """Restore the original attributes, in the reverse order of their replacement."""
        while self._originals:
            setattr(*self._originals.pop())


@contextmanager
def replace_attribute(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Set the attribute `name` of `owner` to `replacement` for the duration of the block."""
    patches = PatchSet()
    patches.replace_attribute(owner, name, replacement)
    try:
        yield
    finally:
        patches.restore_all()


def wrap_function(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Route calls of the function `name` of `owner` to `wrapper`, whose first argument is the original."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return replace_attribute(owner, name, call_wrapper)
