"""Proofs that both ends of a probe's connection have the probe token, which itself is never sent."""

import hmac

import msgspec

NONCE_BYTES = 32


def compute_broker_proof(token: str, probe_nonce: bytes, probe_address: str, broker_port: int) -> bytes:
    """Compute the broker's proof of `token` for `probe_nonce`, or b"" if `token` is empty.

    It covers `probe_address` and `broker_port` as the broker sees them, so that a probe can detect a
    listener that obtained the proof by forwarding the challenge to the real broker.
    """
    return _compute_mac(token, "broker", probe_nonce, probe_address, broker_port)


def compute_probe_proof(token: str, probe_nonce: bytes, broker_nonce: bytes) -> bytes:
    """Compute the probe's proof of `token` for `probe_nonce` and `broker_nonce`, or b"" without a token."""
    return _compute_mac(token, "probe", probe_nonce, broker_nonce)


def _compute_mac(token: str, *fields: str | bytes | int) -> bytes:
    key = token.encode(errors="surrogateescape")
    return hmac.digest(key, msgspec.msgpack.encode(fields), "sha256") if token else b""
