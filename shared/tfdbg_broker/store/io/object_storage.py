"""The storage backend for a store at an object-store URL."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tfdbg_broker.common.tensors import Array
from tfdbg_broker.store.io import object_proxy
from tfdbg_broker.store.io.fork_state import has_inherited_obstore
from tfdbg_broker.store.io.obstore_client import ObstoreClient

_MAX_CONCURRENT_REQUESTS = 16


class ObjectStorage:
    """A `StorageBackend` that uses obstore directly, or through a proxy process after a fork."""

    is_local = False

    def __init__(self, url: str, options: dict[str, Any] | None) -> None:
        self.location = url.rstrip("/")
        self._options = options
        self._client = None if has_inherited_obstore() else ObstoreClient(self.location, options)

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectStorage, (self.location, self._options)

    def read(self, key: str, start: int, stop: int, mapped: bool = False) -> Array | None:
        """Fetch bytes `start` to `stop` of the object `key`. `mapped` has no effect."""
        if self._client is None or has_inherited_obstore():
            return object_proxy.read_range(self.location, self._options, key, start, stop)
        return self._client.read_range(key, start, stop)

    def list_directories(self, key: str) -> list[str]:
        """Return the names of the common prefixes directly under `key`."""
        if self._client is None or has_inherited_obstore():
            return object_proxy.list_directories(self.location, self._options, key)
        return self._client.list_directories(key)

    def is_locked(self, key: str) -> bool:
        """Return False for every `key`, because no writer uses an object store."""
        return False

    def run_for_each[Item](self, function: Callable[[Item], None], items: Iterable[Item]) -> None:
        """Call `function` on each of `items` concurrently, to hide the latency of requests."""
        executor = ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS)
        try:
            list(executor.map(function, items))
        finally:
            executor.shutdown(cancel_futures=True)
