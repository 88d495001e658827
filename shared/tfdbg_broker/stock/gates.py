"""Gate keys, run signatures and reply encoding of TensorFlow's debug protocol.

Both servers of the protocol use them: ingest, and the in-process server of `DebugSession`. Each has its own
state machine, because their guarantees differ.
"""

from collections.abc import Iterable
from typing import Final

from tfdbg_broker.proto.events import Gate
from tfdbg_broker.proto.tfdbg_pb2 import EventReply

GateState = EventReply.State
DISABLED: Final = EventReply.DISABLED  # the debug op sends nothing
READ_ONLY: Final = EventReply.READ_ONLY  # it sends its tensor
READ_WRITE: Final = EventReply.READ_WRITE  # it sends its tensor, and blocks until a reply arrives

RunSignature = tuple[tuple[str, ...], ...]

_MAX_SLOT_DIGITS = 8  # the slot is an int32 in the reply


def build_run_signature(feeds: Iterable[str], fetches: Iterable[str], targets: Iterable[str]) -> RunSignature:
    """Return the key of the executor that TensorFlow uses for `feeds`, `fetches` and `targets`.

    The order of the names within each argument is irrelevant, as it is to TensorFlow.
    """
    return tuple(sorted(feeds)), tuple(sorted(fetches)), tuple(sorted(targets))


def get_gate_key(gate: Gate) -> str:
    """Return the key, `node:slot:DebugOp`, under which the tensors of `gate` arrive."""
    return f"{gate.node}:{gate.slot}:{gate.debug_op}"


def parse_gate_key(key: str) -> tuple[str, int, str] | None:
    """Return the node, slot and debug op in `key`, or None if it is malformed."""
    node, slot, debug_op = ["", "", *key.rsplit(":", 2)][-3:]
    is_valid = node and slot.isdecimal() and len(slot) <= _MAX_SLOT_DIGITS
    return (node, int(slot), debug_op) if is_valid else None


def encode_gate_changes(changes: Iterable[tuple[str, GateState]]) -> bytes:
    """Encode a reply that applies `changes`, each a gate key and its new state. Skip malformed keys.

    Replies may be concatenated: protobuf parses the result as one reply with all their changes, in order.
    """
    reply = EventReply()
    for key, state in changes:
        if fields := parse_gate_key(key):
            reply.changes.add(state=state, node_name=fields[0], output_slot=fields[1], debug_op=fields[2])
    return reply.SerializeToString()


def encode_gate_reset(keys: Iterable[str]) -> bytes:
    """Encode a reply that closes the gates `keys`, whose state is unknown.

    It opens each gate first, because the client logs an error when it closes a gate that is not open.
    """
    return encode_gate_changes((key, state) for key in keys for state in (READ_ONLY, DISABLED))
