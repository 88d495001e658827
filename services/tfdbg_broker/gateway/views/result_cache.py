"""A one-entry cache for an expensive result that several panes and tabs request at once."""

import threading
from collections.abc import Callable


class ResultCache[Result]:
    """Holds the most recent result. Concurrent callers wait for one computation."""

    def __init__(self) -> None:
        self._entry: tuple[object, Result] | None = None
        self._lock = threading.Lock()

    def get_or_compute(self, key: object, compute: Callable[[], Result]) -> Result:
        """Return the cached result if it has `key`; otherwise call `compute` and cache its result."""
        with self._lock:
            if self._entry is None or self._entry[0] != key:
                self._entry = key, compute()
            return self._entry[1]
