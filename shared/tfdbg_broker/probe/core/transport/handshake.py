"""The probe's side of the handshake: it authenticates the listener before any program data is sent."""

import hmac
import secrets

from tfdbg_broker.probe.core.transport.endpoint import TOKEN_VARIABLE, Endpoint
from tfdbg_broker.probe.core.transport.socket_owners import list_loopback_connections, normalize_host
from tfdbg_broker.proto import probe as wire
from tfdbg_broker.proto.authentication import NONCE_BYTES, compute_broker_proof, compute_probe_proof


class UntrustedListenerError(Exception):
    """The listener was not authenticated. The message gives the reason and the remedy."""


class ProbeHandshake:
    """The handshake of one connection to `endpoint`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self.challenge = wire.Challenge(wire.VERSION, secrets.token_bytes(NONCE_BYTES))

    def authenticate_listener(self, response: wire.ChallengeResponse) -> bytes:
        """Authenticate the sender of `response`, and return the probe's own proof of the token.

        Call it while the connection is open. Raises UntrustedListenerError.
        """
        endpoint = self._endpoint
        if endpoint.credentials is None:  # otherwise TLS has verified the listener's certificate
            if endpoint.resolves_to_loopback():
                self._check_loopback_listener(response)
            elif endpoint.token and not self._has_valid_proof(response):
                raise UntrustedListenerError(
                    f"it did not prove that it has this program's token. Give both the same {TOKEN_VARIABLE}"
                )
        return compute_probe_proof(endpoint.token, self.challenge.nonce, response.nonce)

    def _has_valid_proof(self, response: wire.ChallengeResponse) -> bool:
        token, nonce = self._endpoint.token, self.challenge.nonce
        expected = compute_broker_proof(token, nonce, response.probe_address, response.broker_port)
        return bool(token) and hmac.compare_digest(response.proof, expected)

    def _check_loopback_listener(self, response: wire.ChallengeResponse) -> None:
        connections = list_loopback_connections(self._endpoint.port)
        untrusted = [connection for connection in connections if not connection.is_trusted]
        if connections and not untrusted:
            return
        if self._has_valid_proof(response):
            host, _, port = response.probe_address.rpartition(":")
            source = normalize_host(host.strip("[]")), int(port)
            # Where the operating system lists no connection, only the broker's port can be compared.
            sources = [connection.local_address for connection in connections] or [source]
            if response.broker_port == self._endpoint.port and source in sources:
                return
            raise UntrustedListenerError(
                "it forwards to a broker that has the token, but is not shown to belong to you or root. "
                "Start the tunnel yourself, or use TLS"
            )
        uid = untrusted[0].owner_uid if untrusted else None
        owner = "is not shown to belong to you" if uid is None else f"belongs to another user (uid {uid})"
        raise UntrustedListenerError(
            f"it {owner}, and did not prove that it has this program's token. Start your own broker on "
            f"another port (tfdbg-broker up --debugger-port PORT), or give both the same {TOKEN_VARIABLE}"
        )
