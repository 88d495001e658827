"""`connect`, and the debugger that it returns."""

import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal, Self

from tfdbg_broker.common.patterns import get_natural_sort_key
from tfdbg_broker.errors import UserError
from tfdbg_broker.policy.plan import CapturePlan
from tfdbg_broker.policy.unmatched import find_unmatched_breakpoints
from tfdbg_broker.proto import control
from tfdbg_broker.proto.control import BrokerState, ClientConfig, ClientState, Keep, Rule, Selector
from tfdbg_broker.proto.data_api import EventCursor, Watchable
from tfdbg_broker.remote.connection import GatewayConnection
from tfdbg_broker.remote.events import Event, stream_events
from tfdbg_broker.remote.stop import Stop, Texts, send_command, to_string_tuple

if TYPE_CHECKING:
    from tfdbg_broker.store import Recording

type RecordingRef = str | Recording | None  # a recording or its id

_ALL_TENSORS = Selector("pattern", ("",))


def connect(broker: str | os.PathLike[str] = "tfdbg-store", timeout: float | None = 30) -> "Debugger":
    """Connect to `broker`, a store directory or the URL that `up` printed, and wait until it is ready.

    `timeout` limits that wait in seconds, and also each later outage, such as a service restart.
    """
    return Debugger(
        GatewayConnection(os.fspath(broker).strip(), float("inf") if timeout is None else timeout)
    )


class Debugger:
    """Controls a broker. It is thread-safe. Closing it does not affect clients: a paused one stays paused.

    `watch`, `break_at` and `clear` select tensors by `pattern`, or by one of `tensor`, `scope` and `op`.
    Each takes one string or several; with none, all tensors are selected. They apply to every current and
    future client, unless `recording` is given.
    """

    def __init__(self, connection: GatewayConnection) -> None:
        self._connection = connection

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection to the broker."""
        self._connection.close()

    @property
    def url(self) -> str:
        """The URL of the page, with its token."""
        return self._connection.address.url

    @property
    def state(self) -> BrokerState:
        """The current broker state: policy, clients, warnings and counters."""
        state = self._connection.wait_for(lambda: self._connection.state, None)
        assert state is not None
        return state

    @property
    def clients(self) -> tuple[ClientState, ...]:
        """The status of each client."""
        return self.state.clients

    @property
    def stops(self) -> list[Stop]:
        """The current stop of each paused client."""
        return [Stop(self._connection, client.stop) for client in self.clients if client.stop]

    def wait(self, timeout: float | None = None, *, recording: RecordingRef = None) -> Stop:
        """Return a current stop, or else the next one, of any client or of `recording`.

        After `timeout` seconds, raise a TimeoutError that describes the status of the clients.
        """
        recording_id = _get_recording_id(recording)

        def find_current_stop() -> control.StopInfo | None:
            stops = (client.stop for client in self._connection.state.clients if client.stop)
            return next((stop for stop in stops if recording_id in (None, stop.recording)), None)

        stop = self._connection.wait_for(find_current_stop, timeout)
        if stop is None:
            raise TimeoutError(f"no stop within {timeout:g} s: {self._describe_clients()}")
        return Stop(self._connection, stop)

    def watch(
        self,
        pattern: Texts | None = None,
        *,
        tensor: Texts | None = None,
        scope: Texts | None = None,
        op: Texts | None = None,
        keep: Literal["values", "health"] = "values",
        recording: RecordingRef = None,
    ) -> None:
        """Store the values or health (`keep`) of the selected tensors, without pausing.

        Select them by one of `pattern`, `tensor`, `scope` and `op`, or omit these to select all. `recording`
        limits the rule to that recording's client.
        """
        self._add_rule(_build_selector(pattern, tensor, scope, op), keep, None, recording)

    def break_at(
        self,
        pattern: Texts | None = None,
        *,
        tensor: Texts | None = None,
        scope: Texts | None = None,
        op: Texts | None = None,
        recording: RecordingRef = None,
    ) -> None:
        """Store the selected tensors, and pause at each.

        `pattern`, `tensor`, `scope`, `op` and `recording` select them as for `watch`.
        """
        self._add_rule(_build_selector(pattern, tensor, scope, op), None, True, recording)

    def clear(
        self,
        pattern: Texts | None = None,
        *,
        tensor: Texts | None = None,
        scope: Texts | None = None,
        op: Texts | None = None,
        recording: RecordingRef = None,
    ) -> None:
        """Remove the watches and breakpoints on the selected tensors. Conditions remain.

        `pattern`, `tensor`, `scope`, `op` and `recording` select them as for `watch`.
        """
        self._add_rule(_build_selector(pattern, tensor, scope, op), "nothing", False, recording)

    def break_on(self, condition: str) -> None:
        """Pause whenever `condition`, such as `nan` or `max>1e3 in ^dense`, is met."""
        send_command(self._connection, control.AddConditionCommand(condition))

    def clear_condition(self, condition: str) -> None:
        """Remove `condition`, which `break_on` added."""
        send_command(self._connection, control.RemoveConditionCommand(condition))

    def pause(self, recording: RecordingRef = None) -> None:
        """Request that all clients, or that of `recording`, pause. `wait` returns the stop."""
        send_command(self._connection, control.PauseCommand(self._resolve_client(recording)))

    def detach(self, recording: RecordingRef = None) -> None:
        """Run all clients, or that of `recording`, unwatched until the next rule, condition or pause."""
        send_command(self._connection, control.DetachCommand(self._resolve_client(recording)))

    def health_only(self, on: bool = True) -> None:
        """Store only health from now on if `on` is true, which resumes clients from a `disk` stop."""
        send_command(self._connection, control.HealthOnlyCommand(on))

    @property
    def tensors(self) -> list[str]:
        """The watchable tensors of the connected clients or, without any, of the last recording."""
        return sorted(
            {name for ops in self._fetch_watchable().values() for name in ops}, key=get_natural_sort_key
        )

    @property
    def breakpoints(self) -> list[str]:
        """The tensors that have a breakpoint, followed by the breakpoint patterns that match nothing yet."""
        watchable, rules = self._fetch_watchable(), self.state.policy.rules
        pausing = self._filter_tensors(watchable, lambda plan, name, op: plan.resolver.resolve(name, op)[1])
        tensors = {pair for ops in watchable.values() for pair in ops.items()}
        return pausing + find_unmatched_breakpoints(rules, tensors)

    @property
    def watches(self) -> list[str]:
        """The tensors whose values or health are stored, with those of breakpoints and conditions."""
        return self._filter_tensors(self._fetch_watchable(), CapturePlan.is_watched)

    @property
    def conditions(self) -> list[str]:
        """The conditions that pause a client."""
        return list(self.state.policy.conditions)

    def events(
        self, *, recording: RecordingRef = None, past: bool = True, timeout: float | None = None
    ) -> Iterator[Event]:
        """Yield runs, graphs and values as they are stored: all of this broker's if `past`, else new ones.

        The iterator ends when the broker stops or, if `recording` is given, when that recording ends. It
        raises TimeoutError after `timeout` seconds without an event.
        """
        recording_id = _get_recording_id(recording)
        recordings = [client.recording for client in self.clients] if recording_id is None else [recording_id]
        cursors = {
            client_id: EventCursor()
            if past
            else self._connection.fetch_data("end", EventCursor, recording=client_id)
            for client_id in recordings
        }
        return stream_events(self._connection, cursors, recording is not None, timeout)

    def _add_rule(
        self, select: Selector, keep: Keep | None, pause: bool | None, recording: RecordingRef
    ) -> None:
        send_command(
            self._connection,
            control.AddRulesCommand((Rule(select, keep, pause, self._resolve_client(recording)),)),
        )

    def _fetch_watchable(self) -> Watchable:
        return self._connection.fetch_data("tensors", Watchable)

    def _filter_tensors(
        self, watchable: Watchable, predicate: Callable[[CapturePlan, str, str], bool]
    ) -> list[str]:
        """Return the tensors of `watchable` for which `predicate` is true in any client."""
        names: set[str] = set()
        for recording, ops in watchable.items():
            plan = CapturePlan(ClientConfig(recording, self.state.policy))
            names.update(name for name, op in ops.items() if predicate(plan, name, op))
        return sorted(names, key=get_natural_sort_key)

    def _resolve_client(self, recording: RecordingRef) -> str | None:
        """Return the id of `recording`. Raise UserError if it has no client to receive a command."""
        recording_id, client_ids = _get_recording_id(recording), [client.recording for client in self.clients]
        if recording_id is not None and recording_id not in client_ids:
            hint = f"its clients have {', '.join(client_ids[-5:])}" if client_ids else "none has connected"
            raise UserError(f"no client of this broker has the recording {recording_id[:100]!r}: {hint}")
        return recording_id

    def _describe_clients(self) -> str:
        state = self._connection.state
        if not self._connection.connected:
            return "the broker does not respond"
        if state.down:
            return f"the broker's {' and '.join(state.down)} service does not respond"
        if not state.clients:
            return f"no client has connected to {' or '.join(state.addresses) or 'this broker'}"
        descriptions = [
            f"{client.label} is {client.status}" + ("" if client.run is None else f" (run {client.run})")
            for client in state.clients[-5:]
        ]
        return "; ".join([*descriptions, *state.warnings])


def _get_recording_id(recording: RecordingRef) -> str | None:
    return recording if recording is None or isinstance(recording, str) else recording.id


def _build_selector(
    pattern: Texts | None, tensor: Texts | None, scope: Texts | None, op: Texts | None
) -> Selector:
    criteria: dict[Literal["pattern", "tensor", "scope", "op"], Texts | None]
    criteria = {"pattern": pattern, "tensor": tensor, "scope": scope, "op": op}
    selectors = [Selector(by, to_string_tuple(texts)) for by, texts in criteria.items() if texts is not None]
    if len(selectors) > 1:
        raise UserError(
            f"select tensors by one criterion, not by {' and '.join(selector.by for selector in selectors)}"
        )
    return selectors[0] if selectors else _ALL_TENSORS
