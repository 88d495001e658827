"""The thread that flushes a recorder while the program's own thread is blocked or busy."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator

# A run is flushed once it has been open at two consecutive ticks, so an entry waits two intervals at most.
FLUSH_INTERVAL_SECONDS = 0.3
_FORK_TIMEOUT_SECONDS = 2.0

_timers: "weakref.WeakSet[FlushTimer]" = weakref.WeakSet()
_fork_state = threading.local()


class FlushTimer:
    """Calls a bound method at a fixed interval, until it is stopped or the method's object is collected."""

    def __init__(self, method: Callable[[], None]) -> None:
        self.tick_lock = threading.Lock()
        self._get_method = weakref.WeakMethod(method)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run_ticks, name="tfdbg-broker flush", daemon=True)

    @property
    def is_current_thread(self) -> bool:
        """Whether the caller runs on the timer's thread."""
        return threading.current_thread() is self._thread

    def start(self) -> None:
        """Start the thread."""
        _timers.add(self)
        self._thread.start()

    def stop(self) -> None:
        """Stop the thread, and wait briefly for a tick in progress, which may be inside a framework."""
        _timers.discard(self)
        self._stopped.set()
        if self._thread.is_alive() and not self.is_current_thread:
            self._thread.join(FLUSH_INTERVAL_SECONDS)

    def _run_ticks(self) -> None:
        while not self._stopped.wait(FLUSH_INTERVAL_SECONDS) and (method := self._get_method()):
            with self.tick_lock:
                method()
            del method


@contextlib.contextmanager
def try_acquire_lock(lock: "threading.RLock", timeout_seconds: float) -> Iterator[bool]:
    """Hold `lock` during the block if it is acquired within `timeout_seconds`, and yield whether it was."""
    acquired = lock.acquire(timeout=timeout_seconds)
    try:
        yield acquired
    finally:
        if acquired:
            lock.release()


def _suspend_timers() -> None:
    """Wait for ticks in progress, so that a forked child inherits none of the library locks they hold."""
    _fork_state.held_locks = [
        timer.tick_lock
        for timer in list(_timers)
        if not timer.is_current_thread and timer.tick_lock.acquire(timeout=_FORK_TIMEOUT_SECONDS)
    ]


def _resume_timers() -> None:
    while getattr(_fork_state, "held_locks", None):
        _fork_state.held_locks.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_suspend_timers, after_in_parent=_resume_timers, after_in_child=_timers.clear)
