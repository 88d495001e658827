"""A pause of one client, and the commands that resume it."""

import operator
from collections.abc import Iterable
from functools import cached_property

from tfdbg_broker.common.tensors import Array
from tfdbg_broker.errors import UserError
from tfdbg_broker.proto import control
from tfdbg_broker.proto.data_api import RowRecord
from tfdbg_broker.proto.events import Health
from tfdbg_broker.remote.connection import GatewayConnection
from tfdbg_broker.remote.events import ValueEvent

Texts = str | Iterable[str]


class StopIsOver(UserError):
    """The stop is no longer active: its client was already resumed, or has disconnected."""


class Stop:
    """A pause of one client. `tensor`, `value` and `health` are None at a run boundary.

    `condition` is the one that was met. `caveat` is None when the stop is exact, and otherwise explains why
    consumers of the tensor may have run.
    """

    def __init__(self, connection: GatewayConnection, stop: control.StopInfo) -> None:
        self.id, self.recording, self.reason, self.run = stop.id, stop.recording, stop.reason, stop.run
        self.tensor, self.device, self.row = stop.tensor, stop.device, stop.row
        self.condition, self.caveat = stop.condition, stop.caveat
        self._connection = connection

    @property
    def value(self) -> Array | None:
        """The value of the current tensor."""
        return None if self._entry is None else self._entry.value

    @property
    def health(self) -> Health | None:
        """The health of the current tensor."""
        return None if self._entry is None else self._entry.health

    def step(self) -> None:
        """Continue to the next watched tensor or, with nothing watched, to the next tensor."""
        send_command(self._connection, control.StepCommand(self.id))

    def resume(
        self, runs: int | None = None, *, until: Texts = (), to: Texts = (), breakpoints: bool = True
    ) -> None:
        """Continue for `runs` runs, `until` a condition is met or `to` a tensor, whichever comes first.

        If `breakpoints` is false, existing breakpoints and conditions are ignored until then.
        """
        target = control.Selector("tensor", names) if (names := to_string_tuple(to)) else None
        runs = None if runs is None else operator.index(runs)
        send_command(
            self._connection,
            control.ResumeCommand(self.id, runs, to_string_tuple(until), target, bool(breakpoints)),
        )

    @cached_property
    def _entry(self) -> ValueEvent | None:
        if self.row is None:
            return None
        row = self._connection.fetch_data("row", RowRecord, recording=self.recording, row=self.row)
        return ValueEvent(self._connection, self.recording, row)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stop) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"Stop(reason={self.reason!r}, run={self.run}, tensor={self.tensor!r})"


def send_command(connection: GatewayConnection, command: control.Command) -> None:
    """Send `command` over `connection`. Raise StopIsOver or UserError if it is refused."""
    reply = connection.send_command(command)
    if reply.refusal is not None:
        raise (StopIsOver if reply.refusal == "stale" else UserError)(reply.message)


def to_string_tuple(texts: Texts | None) -> tuple[str, ...]:
    """Convert `texts`, which is one string, several or None, to a tuple."""
    return (texts,) if isinstance(texts, str) else tuple(texts or ())
