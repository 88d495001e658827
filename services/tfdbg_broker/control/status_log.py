"""Describes changes of the broker state as log lines."""

import time
from collections.abc import Iterator

from tfdbg_broker.common.formatting import format_count
from tfdbg_broker.proto.control import BrokerState, ClientState

# A program's first graph often only initializes variables, so a pattern gets time to match the next graph.
_WARNING_DELAY_SECONDS = 2.0
_ENDED_STATUSES = {"finished": "finished", "gone": "is gone", "failed": "failed with an exception"}
# The user who requested such a stop is watching for it, and a disk stop has its own warning.
_UNLOGGED_REASONS = ("step", "runs", "pause", "breakpoint", "disk")


class StatusLogger:
    """Compares each broker state with the previous one."""

    def __init__(self) -> None:
        self._state = BrokerState()
        self._warning_due_times: dict[str, float] = {}  # by text; infinity once it is logged

    def describe_changes(self, state: BrokerState, *, is_final: bool = False) -> Iterator[str]:
        """Yield a line for each change in `state`. With `is_final`, no warning is delayed."""
        previous, self._state = self._state, state
        if state.clients is not previous.clients:
            previous_clients = {client.recording: client for client in previous.clients}
            for client in state.clients:
                yield from _describe_client_changes(client, previous_clients.get(client.recording))
        if state.disk != previous.disk:
            yield state.disk or "The store accepts values again."
        now = time.monotonic()
        self._warning_due_times = {
            text: self._warning_due_times.get(text, now + _WARNING_DELAY_SECONDS) for text in state.warnings
        }
        is_idle = is_final or all(client.status in _ENDED_STATUSES for client in state.clients)
        for text, due_time in self._warning_due_times.items():
            if due_time <= now or (is_idle and due_time != float("inf")):
                self._warning_due_times[text] = float("inf")
                yield f"Warning: {text}"


def _describe_client_changes(client: ClientState, previous: ClientState | None) -> Iterator[str]:
    has_ended = client.status in _ENDED_STATUSES
    if previous is None or (previous.status in _ENDED_STATUSES and not has_ended):
        yield f"{client.label} is connected, as recording {client.recording}."
    if has_ended and (previous is None or previous.status != client.status):
        run_count = 0 if client.run is None else client.run + 1
        yield f"{client.label} {_ENDED_STATUSES[client.status]} after {format_count(run_count, 'run')}."
    stop = client.stop
    if (
        stop
        and stop.reason not in _UNLOGGED_REASONS
        and not (previous and previous.stop and previous.stop.id == stop.id)
    ):
        if stop.reason == "start":
            yield f"{client.label} is paused before its first run: choose nodes in the page, then Continue."
        else:
            location = f"at {stop.tensor} in run {stop.run}" if stop.tensor else f"after run {stop.run}"
            yield f"{client.label} is paused {location}, on the condition {stop.condition}: see the page."
