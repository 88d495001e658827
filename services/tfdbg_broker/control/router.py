"""Holds control's state and routes its messages. It does I/O only through callbacks."""

import secrets
import time
from collections.abc import Callable

from msgspec.structs import replace

from tfdbg_broker.bus.channel import HEARTBEAT_TIMEOUT_SECONDS
from tfdbg_broker.control.commands import apply_command, validate_command
from tfdbg_broker.errors import UserError
from tfdbg_broker.proto import control
from tfdbg_broker.proto.bus import (
    ClientRestore,
    CommandRequest,
    CommandResponse,
    FromControl,
    GatewayHeartbeat,
    IngestStatus,
    PolicyUpdate,
    ServiceHeartbeat,
    ToControl,
)
from tfdbg_broker.proto.control import BrokerState, Committed, Policy, Reply

_REQUEST_TIMEOUT_SECONDS = 9.0  # below the gateway's timeout, so that no command takes effect after it
_MAX_LISTED_CLIENTS = 100
_CLIENT_COMMANDS = (control.StepCommand, control.ResumeCommand, control.PauseCommand, control.DetachCommand)


class ControlRouter:
    """Control's state machine, starting from `policy`.

    `send` sends a message to a peer, and `save_policy` persists each new policy.
    """

    def __init__(
        self,
        policy: Policy,
        send: Callable[[FromControl, bytes], object],
        save_policy: Callable[[Policy], None],
    ) -> None:
        # Versions increase across restarts, because the clock advances faster than the state changes.
        self.state = BrokerState(time.time_ns() // 1000, policy)
        self._send = send
        self._save_policy = save_policy
        self._epoch = secrets.token_hex(8)
        self._policy_id = secrets.token_hex(8)
        self._ingest_peer: bytes | None = None
        self._gateway_heartbeat_times: dict[bytes, float] = {}
        self._service_heartbeat_times = dict.fromkeys(("ingest", "history"), time.monotonic())
        # By request id: the request, the gateway that sent it, and its arrival time.
        self._pending_requests: dict[str, tuple[CommandRequest, bytes, float]] = {}

    def receive(self, message: ToControl, peer: bytes) -> None:
        """Handle `message` from the service `peer`."""
        match message:
            case IngestStatus():
                self._handle_status(message, peer)
            case CommandRequest():
                self._handle_command(message, peer)
            case CommandResponse():
                if message.status:
                    self._handle_status(message.status, peer)
                self._send_response(message.id, message.reply)
            case GatewayHeartbeat():
                self._gateway_heartbeat_times[peer] = time.monotonic()
                self._send(ServiceHeartbeat(self._epoch), peer)
                if message.version != self.state.version and self._has_client_states:
                    self._send(self.state, peer)
            case Committed():
                self._broadcast_message(message)
            case ServiceHeartbeat():
                self._service_heartbeat_times["history"] = time.monotonic()

    def check_heartbeats(self) -> None:
        """Update the list of services that are down, and respond to the requests that have timed out."""
        now = time.monotonic()
        self._gateway_heartbeat_times = {
            peer: heartbeat_time
            for peer, heartbeat_time in self._gateway_heartbeat_times.items()
            if now - heartbeat_time < 10 * HEARTBEAT_TIMEOUT_SECONDS
        }
        down = tuple(
            service
            for service, heartbeat_time in self._service_heartbeat_times.items()
            if now - heartbeat_time > HEARTBEAT_TIMEOUT_SECONDS
        )
        self._update_state(replace(self.state, down=down))
        for request, _, request_time in list(self._pending_requests.values()):
            if not isinstance(request.command, _CLIENT_COMMANDS) and "ingest" in down:
                # The command is in the policy, which ingest receives when it reconnects.
                self._send_response(request.id, Reply())
            elif now - request_time > _REQUEST_TIMEOUT_SECONDS:
                self._send_response(
                    request.id, Reply("unavailable", "the broker's ingest service does not answer")
                )

    @property
    def _has_client_states(self) -> bool:
        """Whether ingest has reported or timed out.

        Before that, the state of a restarted control would tell gateways that every stop has ended.
        """
        return self._ingest_peer is not None or "ingest" in self.state.down

    def _handle_status(self, status: IngestStatus, peer: bytes) -> None:
        self._service_heartbeat_times["ingest"] = time.monotonic()
        if status.policy_id != self._policy_id:
            self._send(PolicyUpdate(self._policy_id, self.state.policy), peer)
        if not status.policy_id:
            self._send(ClientRestore(self.state.clients), peer)
            return
        is_new_ingest, self._ingest_peer = peer != self._ingest_peer, peer
        # A restarted ingest reports neither the clients that had ended nor those that have not reconnected.
        reported_ids = {client.recording for client in status.clients}
        previous = [client for client in self.state.clients if client.recording not in reported_ids]
        previous = [
            replace(client, status="gone", stop=None, pending=False, pausing=False)
            if client.status in ("running", "paused")
            else client
            for client in previous
        ]
        self._update_state(
            replace(
                self.state,
                clients=(
                    *previous[max(len(previous) + len(reported_ids) - _MAX_LISTED_CLIENTS, 0) :],
                    *status.clients,
                ),
                addresses=status.addresses,
                disk=status.disk,
                warnings=status.warnings,
                counters=status.counters,
                down=tuple(service for service in self.state.down if service != "ingest"),
            )
        )
        if is_new_ingest:
            for request, _, _ in self._pending_requests.values():
                self._send(request, peer)

    def _handle_command(self, request: CommandRequest, gateway: bytes) -> None:
        self._gateway_heartbeat_times[gateway] = time.monotonic()
        try:
            request = CommandRequest(request.id, validate_command(request.command))
            policy = apply_command(self.state.policy, request.command)
        except UserError as error:
            self._send(CommandResponse(request.id, Reply("invalid", str(error))), gateway)
            return
        if policy != self.state.policy:
            self._save_policy(policy)
            self._policy_id = secrets.token_hex(8)
            if self._ingest_peer:
                self._send(PolicyUpdate(self._policy_id, policy), self._ingest_peer)
            self._update_state(replace(self.state, policy=policy))
        self._pending_requests[request.id] = request, gateway, time.monotonic()
        if self._ingest_peer:
            self._send(request, self._ingest_peer)

    def _send_response(self, request_id: str, reply: Reply) -> None:
        if pending := self._pending_requests.pop(request_id, None):
            self._send(CommandResponse(request_id, replace(reply, version=self.state.version)), pending[1])

    def _update_state(self, state: BrokerState) -> None:
        if state != self.state:
            self.state = replace(state, version=state.version + 1)
            if self._has_client_states:
                self._broadcast_message(self.state)

    def _broadcast_message(self, message: BrokerState | Committed) -> None:
        for gateway in self._gateway_heartbeat_times:
            self._send(message, gateway)
