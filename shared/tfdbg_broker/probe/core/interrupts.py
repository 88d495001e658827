"""Delivers Ctrl+C to a program that is inside native code, and paused on another thread."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

# A signal that is delivered to another thread does not wake the main thread, so it polls.
_POLL_INTERVAL_SECONDS = 0.1


class InterruptibleExecutor:
    """Runs the main thread's calls on a worker thread, so that the main thread can handle signals."""

    def __init__(self, cancel_pauses: Callable[[], None]) -> None:
        self._cancel_pauses = cancel_pauses
        self._pool: ThreadPoolExecutor | None = None

    def call_function[T](self, function: Callable[[], T]) -> T:
        """Return the result of `function`.

        After Ctrl+C, `function` finishes without pausing and then the interrupt is raised, as it would be
        without a debugger.
        """
        if threading.current_thread() is not threading.main_thread():
            return function()
        self._pool = self._pool or ThreadPoolExecutor(1, "tfdbg-broker run")
        future = self._pool.submit(function)
        try:
            while not wait([future], _POLL_INTERVAL_SECONDS).done:
                pass
        except BaseException:
            self._cancel_pauses()
            while not wait([future], _POLL_INTERVAL_SECONDS).done:
                self._cancel_pauses()
            raise
        return future.result()

    def close(self) -> None:
        """Let the worker thread exit, without waiting for it."""
        if self._pool:
            self._pool.shutdown(wait=False)
