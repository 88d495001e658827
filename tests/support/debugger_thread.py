"""Handles the stops of a program that runs on the test's own thread."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def run_debugger_thread(broker, handle_stops):
    """Call `handle_stops(debugger, stop)` on another thread, at the first stop of a client of `broker`."""

    def run_handler():
        try:
            stop = debugger.wait(60)
            assert (stop.reason, stop.run) == ("start", 0)
            handle_stops(debugger, stop)
        finally:
            debugger.clear(".")
            for condition in debugger.conditions:
                debugger.clear_condition(condition)
            for client in debugger.clients:
                if client.status in ("running", "paused"):
                    debugger.detach(client.recording)

    with broker.connect() as debugger, ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_handler)
        yield
        future.result()
