"""The gateway's interface to run control: the control service when live, and a fixed state in a replay."""

from collections.abc import Callable
from typing import Protocol

import msgspec

from tfdbg_broker.proto.control import BrokerState, Command, Committed, Reply

MONITORED_SERVICES = ("ingest", "history", "control")  # the possible items of `BrokerState.down`

Subscriber = Callable[[BrokerState | Committed], None]

_COMMAND_DECODER: msgspec.json.Decoder[Command] = msgspec.json.Decoder(Command)


class ControlBackend(Protocol):
    """The source of broker state, and the receiver of commands."""

    @property
    def state(self) -> BrokerState:
        """The latest broker state."""

    async def send_command(self, command: Command) -> Reply:
        """Execute `command` and return its reply."""

    def subscribe(self, subscriber: Subscriber) -> Callable[[], None]:
        """Call `subscriber` with each new state and commit hint. Return a function that unsubscribes."""


class ReplayControl:
    """The backend of a replay, which has no clients and therefore a constant state."""

    state = BrokerState()

    async def send_command(self, command: Command) -> Reply:
        """Reject `command`."""
        return Reply("invalid", "this is a replay, which is read-only: run control needs `tfdbg-broker up`")

    def subscribe(self, subscriber: Subscriber) -> Callable[[], None]:
        """Ignore `subscriber`, since the state never changes."""
        return lambda: None


class ViewerState(BrokerState, tag="state", frozen=True):
    """The broker state as viewers receive it."""

    live: bool = True  # False in a replay


def encode_state(control: ControlBackend) -> str:
    """Encode the state of `control` as the JSON of a `ViewerState`."""
    state = ViewerState(**msgspec.structs.asdict(control.state), live=not isinstance(control, ReplayControl))
    return msgspec.json.encode(state).decode()


async def run_command(control: ControlBackend, command_json: str | bytes) -> Reply:
    """Decode `command_json` and send it to `control`. Reject malformed input without sending it."""
    try:
        command = _COMMAND_DECODER.decode(command_json)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        return Reply("invalid", f"invalid command: {str(error)[:200]}")
    return await control.send_command(command)
